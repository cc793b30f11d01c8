"""Reads which libraries an ELF shared object needs, and where it looks for them."""

import os
import struct
from contextlib import suppress
from mmap import mmap
from typing import NamedTuple

_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 0, 1, 5, 14, 15, 29
# By the file's class: the header's e_phoff, e_phentsize and e_phnum; a program header's p_type, p_offset,
# p_vaddr and p_filesz; and an entry of the dynamic section.
_LAYOUTS = {1: ("28xI10xHH", "III4xI", "iI"), 2: ("32xQ14xHH", "I4xQQ8xQ", "qQ")}
_BYTE_ORDERS = {1: "<", 2: ">"}
_MOST_TEXT_BYTES = 2**16


class _Entry(NamedTuple):
    tag: int
    value: int
    position: int
    text: str


class SharedObject:
    """Any other content, such as a Mach-O library, has no name and needs nothing."""

    def __init__(self, content: memoryview | mmap) -> None:
        self._content = content
        self._entries: list[_Entry] = []
        with suppress(LookupError, OverflowError, struct.error):
            self._read()
        self.soname = next(iter(self._texts(_DT_SONAME)), None)
        self.needed = self._texts(_DT_NEEDED)
        self.search_path = [x for text in self._texts(_DT_RPATH, _DT_RUNPATH) for x in text.split(":") if x]

    def prefer_library_path(self, names: set[str]) -> None:
        """Edits the content, so that the loader looks for these libraries in LD_LIBRARY_PATH first.

        It would not for one that is needed by its path, or if the object has a DT_RPATH.
        """
        if names.isdisjoint(map(os.path.basename, self.needed)):
            return
        for tag, value, position, text in self._entries:
            folder, slash, name = text.rpartition("/")
            if tag == _DT_RPATH:
                self._entry.pack_into(self._content, position, _DT_RUNPATH, value)
            elif tag == _DT_NEEDED and slash and name in names:
                self._entry.pack_into(self._content, position, tag, value + len(os.fsencode(folder + slash)))

    def _texts(self, *tags: int) -> list[str]:
        return [entry.text for entry in self._entries if entry.tag in tags]

    def _read(self) -> None:
        content = self._content
        if content[:4] != b"\x7fELF":
            return
        header, segment, self._entry = (
            struct.Struct(_BYTE_ORDERS[content[5]] + layout) for layout in _LAYOUTS[content[4]]
        )
        first, step, count = header.unpack_from(content)
        segments = [segment.unpack_from(content, first + number * step) for number in range(count)]
        _, start, _, size = [x for x in segments if x[0] == _PT_DYNAMIC][-1]
        entries = []
        for position in range(start, start + size, self._entry.size):
            tag, value = self._entry.unpack_from(content, position)
            if tag == _DT_NULL:
                break
            entries.append((tag, value, position))
        address = {tag: value for tag, value, _ in entries}[_DT_STRTAB]
        strings = [
            offset + address - base
            for kind, offset, base, length in segments
            if kind == _PT_LOAD and base <= address < base + length
        ][-1]
        for tag, value, position in entries:
            if tag in (_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH):
                text = bytes(content[strings + value : strings + value + _MOST_TEXT_BYTES])
                self._entries.append(_Entry(tag, value, position, os.fsdecode(text.partition(b"\0")[0])))
