"""Run folders as pages for people. Everything here reads what a run has stored."""
