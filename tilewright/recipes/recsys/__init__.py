"""A click or rating model over raw user and item ids."""
