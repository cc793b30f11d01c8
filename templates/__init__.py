"""Jinja templates, installed as `ulpwatch.templates`."""
