"""Fitting networks to limits on cost, and planning how a time limit is spent."""
