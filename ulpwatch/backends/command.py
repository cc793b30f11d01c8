"""The command backend: runs a program, such as a simulator or a board's loader, on tensor files."""

import errno
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Formatter

from ulpwatch.backends.base import Backend, Call, Device, Loaded, check_choice
from ulpwatch.backends.probing import host_environment, try_route
from ulpwatch.errors import InputError, NoVerdictError, unknown
from ulpwatch.jsonable import Json

_MAX_ARGUMENTS = 256
_PROBE = {"command": ["cp", "{x}", "{out}"], "format": "raw"}


def load(kernel: Json, dtype: str) -> Loaded:
    # Imported here, so that a C kernel's process starts without NumPy.
    from ulpwatch.backends.command_launch import TensorFiles

    fixed = {"python": sys.executable, "dtype": dtype}
    if "source" in kernel:
        fixed["source"] = _write_script(kernel["source"])

    def launch(call: Call) -> None:
        # A new folder each time, so that no earlier launch's output can be taken for this one's.
        with tempfile.TemporaryDirectory(
            prefix="launch-", dir=Path.cwd(), ignore_cleanup_errors=True
        ) as folder:
            files = TensorFiles(call, Path(folder), raw=kernel.get("format", "npy").lower() == "raw")
            files.write_inputs()
            values = {**fixed, **_scalar_placeholders(call), **files.paths}
            _run([_fill_placeholders(word, values) for word in kernel["command"]], Path(folder))
            files.read_back()

    environment = {"machine": host_environment()["machine"], "command": shlex.join(kernel["command"])}
    return Loaded(launch, environment, writes_output=False)


def probe() -> list[Device]:
    found = try_route(BACKEND, _PROBE, expected=(1, -1, 1, -1))
    return [found._replace(detail=found.detail or "runs this host's programs")]


def check(kernel: Json) -> None:
    check_choice(kernel, "format", ("npy", "raw"))
    words = kernel["command"]
    if not isinstance(words, list) or not 1 <= len(words) <= _MAX_ARGUMENTS:
        message = (
            f"expected a list of a program and its arguments, at most {_MAX_ARGUMENTS}; no shell splits them"
        )
        raise InputError(message, "command")
    for number, word in enumerate(words):
        if not isinstance(word, str) or "\0" in word:
            raise InputError(f"expected text, got {word!r:.60}", f"command[{number}]")
        try:
            _parse_placeholders(word)
        except ValueError as error:
            raise InputError(f"{error}; write {{{{ and }}}} for a brace", f"command[{number}]") from None


def _write_script(source: str) -> str:
    script = Path("kernel-script").absolute()
    script.write_text(source, encoding="utf-8")
    script.chmod(0o700)
    return str(script)


def _scalar_placeholders(call: Call) -> dict[str, str]:
    numbers = {
        name: str(int(value) if isinstance(value, bool) else value) for name, value in call.scalars.items()
    }
    for name, buffer in call.buffers.items():
        numbers |= {f"{name}.shape{axis}": str(size) for axis, size in enumerate(buffer.shape)}
    return numbers


def _parse_placeholders(word: str) -> list[tuple[str, str | None]]:
    """Splits a word into pairs of literal text and the name of the placeholder that follows it."""
    pieces = list(Formatter().parse(word))
    if any(name == "" or style or conversion for _, name, style, conversion in pieces):
        raise ValueError("a placeholder is a name in braces")
    return [(text, name) for text, name, _, _ in pieces]


def _fill_placeholders(word: str, values: dict[str, str]) -> str:
    pieces = _parse_placeholders(word)
    for _, name in pieces:
        if name and name not in values:
            raise NoVerdictError("input", unknown("placeholder", name, values))
    return "".join(text + (values[name] if name else "") for text, name in pieces)


def _run(command: list[str], folder: Path) -> None:
    program = Path(command[0]).name
    try:
        status = subprocess.run(command, cwd=folder, check=False).returncode
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            raise NoVerdictError(
                "input", f"{program} is not a program; start a script with a #! line"
            ) from None
        raise NoVerdictError("infrastructure", f"cannot run {command[0]!r}: {error.strerror}") from None
    if status == -signal.SIGKILL:
        raise NoVerdictError("infrastructure", f"SIGKILL ended {program}; was memory short?")
    if status == -signal.SIGXFSZ:
        raise NoVerdictError("crash", f"{program} passed this host's limit on the size of a file")
    if status:
        ending = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        raise NoVerdictError("crash", f"{program} {ending}")


BACKEND = Backend(
    "command", required=("command",), optional=("source", "format"), load=load, probe=probe, check=check
)
