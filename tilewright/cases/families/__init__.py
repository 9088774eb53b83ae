"""One module for each family, which has its name. Each has a list `CASES`, and is found without being listed."""
