"""The cases, timing and reports behind `tilewright bench`. Internal."""
