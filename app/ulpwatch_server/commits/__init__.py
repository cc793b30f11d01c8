"""The commit graph of each project. The `history` package follows results along it."""
