"""Adds the checks of checked mode to the IR of a kernel."""
