"""Messages about the default branch, sent through Apprise. docs/guides/notifications.md has the rules.

Start with `announcements.py`, which decides what is news. `delivery.py` sends it.
"""
