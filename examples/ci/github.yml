# Copy to .github/workflows/. Set the variables ULPWATCH_SERVER and ULPWATCH_SOURCE (git+ and the address
# of your copy of the ulpwatch repository), and the secret ULPWATCH_TOKEN.
name: kernels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    # A pull request from a fork is given no secrets.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    steps:
      - uses: actions/checkout@v5
        with:
          # The pull request's own head, and enough history to find where it left main.
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 200
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$ULPWATCH_SOURCE#subdirectory=client"
        env:
          ULPWATCH_SOURCE: ${{ vars.ULPWATCH_SOURCE }}
      - run: ulpwatch run kernels.toml --gate new --junit ulpwatch.xml
        env:
          ULPWATCH_SERVER: ${{ vars.ULPWATCH_SERVER }}
          ULPWATCH_TOKEN: ${{ secrets.ULPWATCH_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: junit
          path: ulpwatch.xml
