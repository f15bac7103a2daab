"""The run within a budget. `stages.py` holds its decisions, from top to bottom."""
