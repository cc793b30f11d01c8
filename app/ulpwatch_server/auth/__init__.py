"""Who may read and write what. docs/access.md describes it."""
