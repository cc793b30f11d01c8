"""Projects. Their page shows a branch's `health`, its `recent_changes` and a `matrix` of its ops."""
