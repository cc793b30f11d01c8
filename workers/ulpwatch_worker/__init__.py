"""Celery tasks, leases and the sweeper. Private."""
