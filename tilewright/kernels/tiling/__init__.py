"""How a kernel gets its tile: by a formula, from `tilewright tune`, or pinned by a test."""
