"""Checked mode: kernels that stop at an access that would be wrong or unordered on a GPU."""
