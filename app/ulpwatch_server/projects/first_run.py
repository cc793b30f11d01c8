"""The commands that an empty page offers. A test pastes each into a shell."""

import json
from shlex import quote

_SUITE = """cat > first.toml <<'END'
project = "{project}"

[[cases]]
name = "add"
op = "add"
dims = {{ N = [7, 1000] }}
inputs = {{ a = {{ shape = ["N"] }}, b = {{ shape = ["N"] }} }}

[cases.kernel]
backend = "python"
entry = "add"
source = "def add(a, b): return a + b"
END
ulpwatch run first.toml --server {server}{labels}"""

_PYTEST = """cat > test_first.py <<'END'
import numpy as np
import ulpwatch

def test_matmul():
    a, b = np.random.default_rng(0).random((2, 64, 64), np.float32)
    ulpwatch.assert_op("matmul", {{"a": a, "b": b}}, a @ b)
END
pytest test_first.py --ulpwatch-project={project} \\
  --ulpwatch-server={server}{labels}"""

_CURL = """curl {runs} \\
  -H "Authorization: Bearer $ULPWATCH_TOKEN" \\
  -H 'Content-Type: application/json' \\
  -d '{{"project": {project},{labels}
    "cases": [{{"name": "first",
    "actual": {{"values": [1.0, 2.0, 3.0]}},
    "expected": {{"values": [1.0, 2.0, 3.0000002]}}}}]}}'"""


def first_run_commands(base_url: str, project: str | None = None) -> dict[str, str]:
    """A project's name has no character that a shell or TOML would read.

    With no project, they post to a sample one under one made-up commit, so that none of the three counts as
    missing from the others. A real project gets no such commit, which would outrank its runs that have none.
    """
    labels = {} if project else {"commit": "first", "branch": "main"}
    project = project or "hello"

    def spelled(form: str) -> str:
        return "".join(form.format(*label) for label in labels.items())

    server, runs = quote(base_url), quote(f"{base_url}/api/v1/runs")
    commands = {
        "suite": _SUITE.format(project=project, server=server, labels=spelled(" \\\n  --{} {}")),
        "pytest": _PYTEST.format(project=project, server=server, labels=spelled(" \\\n  --ulpwatch-{}={}")),
        "curl": _CURL.format(project=json.dumps(project), runs=runs, labels=spelled(' "{}": "{}",')),
    }
    # Outside any checkout, whose default branch the sample would take.
    for name in ("suite", "pytest") if labels else ():
        commands[name] = f'(cd "$(mktemp -d)"\n{commands[name]})'
    return commands
