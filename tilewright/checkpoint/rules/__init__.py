"""The language of patterns and rules. It deals in names, and never sees a tensor."""
