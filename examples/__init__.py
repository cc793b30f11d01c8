"""Example kernels and suites, installed as `app.examples` for the demo."""
