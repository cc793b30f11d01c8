"""The pytest plugin: `recording` runs beside the tests, and `posting` in the main process.

Every pytest session loads this file, so it imports the rest only when --ulpwatch-server is given.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

MARKER = "no_ulpwatch"
_OPTIONS = {
    "server": ("URL", "Record every ulpwatch comparison in one run on this server."),
    "project": ("NAME", "The run's project. By default, the root folder's name."),
    "device": ("LABEL", "The device that the tests run on."),
    "commit": ("SHA", "The commit under test. By default it is detected."),
    "branch": ("NAME", "Its branch."),
    "data": ("DIR", "A local server's data folder, for its token."),
    "save": ("DIR", "Where to save a run that cannot be posted. By default, the root folder."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ulpwatch", "recording comparisons on a ulpwatch server")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--ulpwatch-{name}", metavar=metavar, help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{MARKER}: keep this test out of the run that --ulpwatch-server posts"
    )
    if not config.getoption("ulpwatch_server") or config.getoption("collectonly"):
        return
    from ulpwatch.pytest_plugin.posting import Poster
    from ulpwatch.pytest_plugin.recording import Recorder

    recorder = Recorder(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Poster(config, recorder), "ulpwatch-poster")
    config.pluginmanager.register(recorder, "ulpwatch-recorder")
