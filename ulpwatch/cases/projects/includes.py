"""The headers that a kernel in C, CUDA or OpenCL includes, and the folders that its flags name."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ulpwatch.backends.project import is_library_file
from ulpwatch.cases.projects.collecting import Project, files_under
from ulpwatch.errors import InputError

# Whatever #if lies around it, since only the worker's compiler knows which branch it takes.
_INCLUDE = re.compile(
    rb"(?:#[ \t]*(?:include|include_next|import|embed)|__has_include[ \t]*\(|\.include|\.incbin)\s*"
    rb'(?:"([^"\n\0]+)"|<([^>\n\0]+)>)'
)
_INCLUDE_OF_MACRO = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_LINE_JOIN = re.compile(rb"\\\r?\n")
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".def"}
# A flag that takes a path, which may be the next word.
_PATH_FLAG = re.compile(r"(-I|-isystem|-iquote|-idirafter|-L|-include|-imacros|--pre-include=?)(?!-)(.*)")
_FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")


class CProject(Project):
    _SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")

    def _include_relative_folders(self) -> None:
        words, moved = self._flags(), set[int]()
        for flag, name, positions in _relative_paths(words):
            if flag in _FOLDER_FLAGS and self._reader.path_of(name).is_dir():
                self._include(name)
                moved.update(positions)
        if moved:
            self._kernel["flags"] = [word for number, word in enumerate(words) if number not in moved]
        super()._include_relative_folders()

    def _flags(self) -> list[str]:
        """Empty if they are malformed, which the case's own check reports."""
        flags = self._kernel.get("flags")
        if isinstance(flags, str):
            with suppress(ValueError):
                return shlex.split(flags)
        return flags if isinstance(flags, list) and all(isinstance(x, str) for x in flags) else []

    def _follow_flags(self) -> None:
        for flag, name, _ in _relative_paths(self._flags()):
            if flag not in (*_FOLDER_FLAGS, "-L"):
                self._add_header(name, self._folders)
                if self._add_header(name, [self._reader.suite.parent]):
                    self._include(self._reader.name_of(self._reader.suite.parent))

    def _check_complete(self, own: Path | None) -> None:
        for flag, name, _ in _relative_paths(self._flags()):
            folder = self._reader.path_of(name)
            if flag in _FOLDER_FLAGS and self._ids:
                raise InputError(f"there is no folder {folder}", "flags")
            if flag == "-L" and (self._ids or any(is_library_file(x.name) for x in folder.glob("lib*"))):
                message = f"-L{name} is relative, so it is not sent; name its file in `libraries`"
                raise InputError(message, "flags")

    def _add_header(self, name: str, folders: list[Path]) -> list[str]:
        """Adds every match and not only the first, for #include_next."""
        paths = (self._reader.path_of(name, folder) for folder in folders)
        return [self._add(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113 (long names)

    def _follow(self, content: bytes, path: Path | None, is_main: bool) -> None:
        own = [path.parent] if path else []
        content = _LINE_JOIN.sub(b"", content)
        for quoted, bracketed in dict.fromkeys(_INCLUDE.findall(content)):
            if not Path(name := os.fsdecode(quoted or bracketed)).is_absolute():
                self._add_header(name, own * bool(quoted) + self._folders)
        if _INCLUDE_OF_MACRO.search(content):
            nearby = [*(x for folder in own for x in folder.iterdir()), *files_under(self._folders)]
            for header in nearby:
                if header.suffix in _HEADER_SUFFIXES and header.is_file():
                    self._add(header)


def _relative_paths(flags: list[str]) -> Iterator[tuple[str, str, range]]:
    """Each flag that gives a relative path, that path, and the positions of its one or two words."""
    for number, word in enumerate(flags):
        if found := _PATH_FLAG.fullmatch(word):
            path = found[2] or "".join(flags[number + 1 : number + 2])
            if path and path.isprintable() and not path.startswith(("/", "=")):
                yield found[1], path, range(number, number + (1 if found[2] else 2))
