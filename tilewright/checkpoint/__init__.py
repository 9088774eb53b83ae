"""FlexCheckpoint: checkpoints that load into another layout, or on another number of ranks."""
