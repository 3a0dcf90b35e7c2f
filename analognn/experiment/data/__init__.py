"""Reading data sets, and cutting them into batches."""
