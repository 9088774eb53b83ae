"""Hash tables in checkpoints: stored by key, in parts by rank and in layers by save."""
