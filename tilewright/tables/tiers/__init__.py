"""Hash tables that keep only some of their rows on the device."""
