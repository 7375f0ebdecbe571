"""Keeps excluded, clear and erased values out of a run, and takes out those that are stored already."""
