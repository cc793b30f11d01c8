"""Seeded input tensors."""
