"""`tilewright train mnist`: a small CNN on grey images in MNIST's format."""
