"""The client of a ulpwatch server."""
