"""Results: first a job, then a verdict."""
