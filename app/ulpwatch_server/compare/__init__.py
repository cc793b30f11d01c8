"""The two comparisons that a user can ask for: of two uploaded files, and of two runs."""
