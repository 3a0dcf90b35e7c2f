"""Many runs from one file, on a pool of workers."""
