"""Copies of the database, the store and the token."""
