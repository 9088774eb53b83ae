"""A DLRM over a log of many dense and categorical columns, which is streamed from its file."""
