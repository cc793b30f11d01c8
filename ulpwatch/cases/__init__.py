"""Cases as users write them, and their way to a plan. Nothing here runs a kernel.

A suite file or a request holds `Case`s (schema.py). A case sweeps into `Point`s (sweep.py), and each point
gets a `CasePlan` (plan.py). A new key of a case starts in schema.py.
"""
