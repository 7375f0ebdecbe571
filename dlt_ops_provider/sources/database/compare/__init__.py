"""Compares a table with its copy. Read `replica.py` first: it says what a run compares, and what comes of it."""
