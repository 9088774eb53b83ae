"""What modules do as they are loaded: their hooks, and their own `_load_from_state_dict`."""
