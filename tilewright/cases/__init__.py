"""One declaration for each operator, from which come the generic tests, `check`, `audit`, `bench` and `tune`."""
