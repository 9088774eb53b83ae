"""Writes weights for other programs: one safetensors file, alone or in a Hugging Face folder."""
