"""What a call of a network needs while it runs: its noise key, its splices and its backward rules."""
