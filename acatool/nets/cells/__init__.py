"""The networks that are built from cells: the target net and the super-net."""
