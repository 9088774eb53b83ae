"""`tilewright train transformer`: a byte-level language model with sparse attention."""
