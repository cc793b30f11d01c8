"""Jinja templates, installed as `app.templates`."""
