"""Finding the program that fits a call, and running it."""
