"""The timing and reports behind `tilewright bench`. Internal."""
