"""Finds the files that a suite's kernel needs: those that it names, and whatever those include or import.

Nothing else is sent to a server, so a folder's other contents, such as a .env file, stay where they are.
"""

from ulpwatch.backends import BACKENDS
from ulpwatch.cases.projects.collecting import ProjectReader
from ulpwatch.cases.projects.imports import PythonProject
from ulpwatch.cases.projects.includes import CProject
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json

# All that collecting reads or changes of a kernel.
_KEYS = ("source", "source_path", "sources", "library", "libraries", "include", "files", "flags", "env")


def add_files(reader: ProjectReader, kernel: Json, source_file: str | None) -> None:
    """Gives a kernel its `files`, and makes its paths relative to the root."""
    name = str(kernel.get("backend")).lower()
    if name not in BACKENDS or not (backend := BACKENDS[name]).language:
        return
    for key in ("sources", "library", "libraries"):
        if key in kernel and key not in backend.optional:
            raise InputError(f"the {name} backend does not take this key", key)
    given = {key: kernel.pop(key) for key in _KEYS if key in kernel}
    # A source may be long, and a string keeps its hash.
    identity = (
        name,
        source_file,
        *((key, x if isinstance(x, str) else (repr(x),)) for key, x in given.items()),
    )
    try:
        if identity not in reader.collected:
            (PythonProject if backend.language == "python" else CProject)(reader, given).collect(
                source_file, backend
            )
            reader.collected[identity] = given
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    kernel |= reader.collected[identity]
