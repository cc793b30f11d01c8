"""Who may read and write what. docs/guides/access.md describes it."""
