"""Pooling of images, over windows or over whole planes."""
