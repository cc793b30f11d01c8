"""`/healthz` and `/metrics`."""
