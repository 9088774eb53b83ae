"""The models, data readers and training loop behind `tilewright train`. Internal."""
