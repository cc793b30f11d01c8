"""Who may read and write what. docs/guides/access.md describes it for users.

`gate.py` checks every request against the rule that `permissions.py` lists for its route.
"""
