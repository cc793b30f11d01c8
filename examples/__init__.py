"""Example kernels and suites, installed as `ulpwatch_server.examples` for the demo."""
