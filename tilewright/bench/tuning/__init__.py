"""`tilewright tune`: time candidate tiles on the cases that use them, and store the fastest."""
