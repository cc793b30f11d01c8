"""Adds the library's files, which lie outside this folder, to a build of `ulpwatch-client`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PLACE_IN_WHEEL = {"ulpwatch": "ulpwatch", "templates": "ulpwatch/templates"}


class LibraryFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An unpacked sdist holds the files itself.
        here = Path(self.root)
        root = here if (here / "ulpwatch").is_dir() else here.parent
        if self.target_name == "sdist":
            build_data["force_include"] |= {str(root / name): name for name in _PLACE_IN_WHEEL}
        else:
            build_data["force_include"] |= {str(root / name): to for name, to in _PLACE_IN_WHEEL.items()}
