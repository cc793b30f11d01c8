"""`python -m ulpwatch`."""

import sys

from ulpwatch.cli.main import main

# Python put the current folder first, and its own `app` or `workers` would shadow ours.
if not sys.flags.safe_path:
    del sys.path[0]
main()
