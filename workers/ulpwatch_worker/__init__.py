"""The worker, which runs queued cases, and the commands that start it and the server.

`serve` starts a `supervisor`, which runs the `sweeper` and a Celery `pool`. In each pool process a slot
(`tasks`) asks the `scheduler` for cases, leases them from the `queue` and hands them to a `verifier`.
"""
