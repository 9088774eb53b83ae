"""Convolution and pooling at the occupied sites of a grid, and the neighbour tables that they read."""
