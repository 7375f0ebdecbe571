"""The validation rules: `engine.validate` is Tier 1, and `run_checks.enforce` is what every run repeats."""
