"""The files of a checkpoint: how they are laid out, written and read."""
