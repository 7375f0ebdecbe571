"""What a table is: its names, its types and how it is written. Nothing here connects or reads a row."""
