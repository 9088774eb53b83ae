"""Features at the occupied sites of a 2D or 3D grid, and the operators on them."""
