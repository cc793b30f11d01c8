"""`python -m ulpwatch`."""

import sys

from ulpwatch.cli.main import main

# Python put the current folder first, where a user's own modules could shadow those that we import.
if not sys.flags.safe_path:
    del sys.path[0]
main()
