"""Check types, the plan that config makes of them, and what they find."""
