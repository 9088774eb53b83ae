"""Tables whose rows are found by key: what their modules, the optimizers and checkpoints share."""
