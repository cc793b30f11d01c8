"""Series over commits: baselines, changes, drift, and what engineers have acknowledged."""
