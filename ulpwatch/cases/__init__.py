"""A case, from its schema to its result."""
