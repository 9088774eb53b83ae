"""Layer, RMS, group and batch norms."""
