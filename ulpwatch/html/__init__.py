"""Reports as HTML, for the server's pages and for `ulpwatch compare --html`. It imports no web framework.

The markup is in templates/. A new chart gets its geometry in `charts`, and a field in `ReportContext`.
"""
