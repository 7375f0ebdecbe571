"""What must not be stored of a row: its excluded fields, the clear values of its hashed ones, or all of it."""
