"""What several packages must agree on. Nothing here imports the rest of Tilewright."""
