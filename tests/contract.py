"""The public names, commands and JSON as they are now. `python -m tests.contract` pins them in PINNED."""

import inspect
import json
import tempfile
from pathlib import Path

import numpy as np
import typer.main

import ulpwatch
import ulpwatch.ggml
from ulpwatch.cli.main import build
from ulpwatch_server.main import create_app
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings

PINNED = Path(__file__).parent / "data" / "contract.json"
_PROSE = ("description", "summary", "title", "examples")


def assert_holds(found, recorded, place, equal=lambda found, recorded: found == recorded):
    """A later version may add keys, and nothing else."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{place}.{key}"
            assert_holds(found[key], value, f"{place}.{key}", equal)
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for number, pair in enumerate(zip(found, recorded, strict=True)):
            assert_holds(*pair, f"{place}[{number}]", equal)
    else:
        assert equal(found, recorded), f"{place} is {found!r}, not {recorded!r}"


def _parameters(function):
    found = inspect.signature(function).parameters.values()
    return {
        each.name: {
            "position": number if each.kind <= each.POSITIONAL_OR_KEYWORD else None,
            "required": each.default is each.empty,
        }
        for number, each in enumerate(found)
    }


def python():
    names = {name: getattr(ulpwatch, name) for name in ulpwatch.__all__}
    for module in (ulpwatch.ggml, ulpwatch.plugins, ulpwatch.tensile, ulpwatch.tosa):
        names |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: _parameters(x) if inspect.isfunction(x) else {} for name, x in names.items()}


def commands(command=None):
    command = command or typer.main.get_command(build())
    options = {flag: {} for option in command.params for flag in option.opts if flag.startswith("--")}
    return options | {name: commands(each) for name, each in getattr(command, "commands", {}).items()}


def reports():
    """Small integers, so that no figure depends on the order of a sum."""
    a = (np.arange(16 * 24).reshape(16, 24) * 7 % 11 - 5).astype(np.float32)
    right, tail = a @ a.T, a @ a.T
    tail[:, -1] = 0
    found = {
        "passed": ulpwatch.verify("matmul", {"a": a, "b": a.T}, right),
        "failed": ulpwatch.verify("matmul", {"a": a, "b": a.T}, tail),
        "sampled": ulpwatch.compare(right, right, elements_to_validate=9),
        "parts": ulpwatch.compare({"x": a, "y": a[0, :2] + 1}, {"x": a, "y": a[0, :2]}, print_max=1),
    }
    return {name: report.to_dict() for name, report in found.items()}


def _without_prose(node, are_names=False):
    if isinstance(node, list):
        return [_without_prose(each) for each in node]
    if not isinstance(node, dict):
        return node
    kept = [key for key in node if are_names or key not in _PROSE]
    return {key: _without_prose(node[key], key == "properties") for key in kept}


def http():
    with tempfile.TemporaryDirectory() as folder:
        service = Service(Settings(data=Path(folder)))
        service.prepare()
        document = create_app(service).openapi()
        service.database.engine.dispose()
    return _without_prose({"paths": document["paths"], **document["components"]})


PARTS = {part.__name__: part for part in (python, commands, reports, http)}

if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(part())}" for name, part in PARTS.items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
