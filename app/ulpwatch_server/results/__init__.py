"""Results. Each is one point of a case: a job for a worker at first, and then a verdict.

A new section of the result page goes in `templates/result.html`, and gets its data in `pages.py`.
"""
