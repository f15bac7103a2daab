"""Run folders: what they store, comparing it on resume, and reading older releases'."""
