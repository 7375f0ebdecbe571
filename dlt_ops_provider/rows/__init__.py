"""The way of a row: model → cursor → conform → checks → write. Start with `step.py`."""
