"""Keeps the store within its budget."""
