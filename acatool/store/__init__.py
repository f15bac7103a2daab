"""Model files and run folders, and reading those of older releases."""
