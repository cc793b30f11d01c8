"""The plugin of docs/guides/plugins.md, as an installed package."""

import tomllib

from tests.server import Server
from tests.slow.test_manual import code_blocks


def test_an_op_a_rule_and_a_backend_come_from_entry_points(tmp_path):
    (tmp_path / "my_plugin.py").write_text(code_blocks("guides/plugins.md", "python")[0])
    groups = tomllib.loads(code_blocks("guides/plugins.md", "toml")[0])["project"]["entry-points"]
    (metadata := tmp_path / "my_plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my_plugin\nVersion: 1\n")
    sections = (
        f"[{group}]\n{name} = {target}\n"
        for group, entries in groups.items()
        for name, target in entries.items()
    )
    (metadata / "entry_points.txt").write_text("".join(sections))
    case = {
        "name": "cube",
        "op": "cube",
        "params": {"gain": [2.0, 3.0]},
        "inputs": {"x": {"shape": [50]}},
        "kernel": {"backend": "numpy_expression", "expression": "2 * x * x * x"},
        "checks": [{"rule": "auto"}, {"rule": "absolute", "most": 1e-3}],
    }
    with Server(tmp_path, "--backend", "numpy_expression", env={"PYTHONPATH": str(tmp_path)}) as server:
        results = server.results(server.submit(case))
    verdicts = {
        name: [check["passed"] for check in result["report"]["checks"]] for name, result in results.items()
    }
    assert verdicts == {"cube[gain=2.0]": [True, True], "cube[gain=3.0]": [False, False]}
