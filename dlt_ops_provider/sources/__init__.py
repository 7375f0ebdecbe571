"""Building a source: its context, its secrets, and the sources of dlt's that need no Python."""
