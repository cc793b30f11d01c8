"""The database: connections, all the tables, and the look-ups that several packages share.

A new table or column goes in `tables.py`, with a migration in the repository's `migrations/versions/`.
"""
