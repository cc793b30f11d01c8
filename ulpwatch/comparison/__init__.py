"""The one-pass scan and the report made from it."""
