"""One module for each family. Each lists its `CASES`, whose names start with the family's, for the registry."""
