"""The pytest plugin: `recording` runs beside the tests, and `session` in the main process.

Every pytest session loads this file, so it imports the rest only when it is turned on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    import pytest

MARKER = "no_ulpwatch"
_OPTIONS = {
    "json": ("FILE", "Write each comparison's report, and the audit, to this file. Implies --ulpwatch."),
    "server": ("URL", "Post the comparisons as one run to this server. Implies --ulpwatch."),
    "project": ("NAME", "The run's project. By default, the root folder's name."),
    "device": ("LABEL", "The device that the tests run on."),
    "commit": ("SHA", "The commit under test. By default it is detected."),
    "branch": ("NAME", "Its branch."),
    "data": ("DIR", "A local server's data folder, for its token."),
    "save": ("DIR", "Where to save a run that cannot be posted. By default, the root folder."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ulpwatch", "recording and auditing numerical comparisons")
    group.addoption(
        "--ulpwatch",
        action="store_true",
        help="Record NumPy's, PyTorch's and Triton's assertions, diagnose failures, and name weak tests.",
    )
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--ulpwatch-{name}", metavar=metavar, help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: keep this test out of what --ulpwatch records")
    if not (config.getoption("ulpwatch") or wants_results(config)) or config.getoption("collectonly"):
        return
    from ulpwatch.pytest_plugin.recording import Recorder
    from ulpwatch.pytest_plugin.session import Session

    recorder = Recorder(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Session(config, recorder), "ulpwatch-session")
    config.pluginmanager.register(recorder, "ulpwatch-recorder")


def wants_results(config: pytest.Config) -> bool:
    """Whether passes need a report. The terminal's summary needs none."""
    return bool(config.getoption("ulpwatch_server") or config.getoption("ulpwatch_json"))


def path_option(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(f"ulpwatch_{option}")
    return config.invocation_params.dir / given if given else None
