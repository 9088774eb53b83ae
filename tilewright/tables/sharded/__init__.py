"""Hash tables whose keys are divided among ranks."""
