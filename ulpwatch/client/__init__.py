"""What the commands and the pytest plugin share to work with a server.

`http` makes the calls. `git` and `ci` label a run, `reporting` and `importing` build its cases, and
`run_summary` and `ci_reports` describe it once it has finished.
"""
