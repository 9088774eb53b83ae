"""From a checkpoint, rules and a model to a plan of what goes where."""
