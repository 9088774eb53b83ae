"""Attention within a band of the scores, under any dense mask."""
