"""Projects, their commits and their series."""
