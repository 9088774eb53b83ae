"""Compile recorded launches for a GPU that need not be present, and judge the machine code."""
