"""The commands that need no service. A command's docstring is its --help text.

All of these load for every call, so each imports NumPy, httpx and the library only inside its function.
"""
