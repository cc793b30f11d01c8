"""Bubblewrap's command line: the namespaces, and which of the host's files are seen."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ulpwatch.sandbox.policy import Bubblewrap

NEWER_OPTIONS = ("--size", "--disable-userns")

# No --new-session: the process has no terminal, and must stay in the group that is killed.
_CONFINEMENT = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--as-pid-1"]
_GPU_NODES = ("nvidia*", "kfd", "dri", "dxg", "accel", "mali*")
# Each kernel has its own, in memory.
SCRATCH = (Path("/tmp"), Path("/dev/shm"))


def bubblewrap_command(bubblewrap: Bubblewrap, folder: Path, scratch_bytes: int) -> list[str]:
    """What precedes a program that may write only to `folder` and to a /tmp and /dev/shm of its own."""
    view = _View(bubblewrap.shown, [*bubblewrap.hidden, *_host_sockets()])
    mounts = view.mounts()
    size = ["--size", str(scratch_bytes)] if "--size" in bubblewrap.newer_options else []
    mounts |= {path: [*size, "--tmpfs"] for path in SCRATCH}
    mounts |= {Path("/proc"): ["--proc"], Path("/dev"): ["--dev"]}
    # Root needs no capability to write these.
    mounts |= {Path(name): ["--ro-bind-try", name] for name in ("/proc/sys", "/proc/sysrq-trigger")}
    mounts |= {path: ["--dev-bind", str(path)] for name in _GPU_NODES for path in Path("/dev").glob(name)}
    mounts[folder] = ["--bind", str(folder)]
    command = [bubblewrap.program, *_CONFINEMENT, "--chdir", str(folder)]
    if "--disable-userns" in bubblewrap.newer_options:
        command.append("--disable-userns")
    # Sorted, a folder comes before all that is in it.
    for path, option in sorted(mounts.items()):
        command += [*option, str(path)]
    # These are made of memory, and have no size.
    for path in dict.fromkeys([*view.covers, Path("/dev"), Path("/")]):
        if path not in SCRATCH:
            command += ["--remount-ro", str(path)]
    return [*command, "--"]


class _View:
    """The innermost of the shown and hidden paths decides what is seen. Between equals, hidden does."""

    def __init__(self, shown: Iterable[Path], hidden: Iterable[Path]) -> None:
        present = [path for path in shown if os.access(path, os.R_OK)]
        self._links = {link for path in present for link in _links_to(path)}
        self._hidden = {path.resolve() for path in hidden}
        self._seen = {path.resolve(): True for path in present}
        self._seen |= dict.fromkeys([*SCRATCH, *self._hidden], False)
        for path in self._hidden:
            if self._inherits(path) and not _is_folder(path):
                self._leave_out(path)
        self.covers = [
            path
            for path, seen in self._seen.items()
            if not seen and self._inherits(path) and _is_folder(path)
        ]

    def mounts(self) -> dict[Path, list[str]]:
        """For each place, the option that fills it."""
        links = [link for link in self._links - self._hidden if not self._inherits(link)]
        binds = [path for path, seen in self._seen.items() if seen and not self._inherits(path)]
        return {
            **{link: ["--symlink", str(link.readlink())] for link in links},
            **{path: ["--ro-bind-try", str(path)] for path in binds},
            **{path: ["--tmpfs"] for path in self.covers},
        }

    def _inherits(self, path: Path) -> bool:
        """Whether the folder around it is seen."""
        return next((self._seen[parent] for parent in path.parents if parent in self._seen), False)

    def _leave_out(self, file: Path) -> None:
        """Shows its neighbours one by one. A mount over it would miss a journal that is made later."""
        folder = next(parent for parent in file.parents if os.access(parent, os.R_OK))
        self._seen[folder] = False
        for neighbour in folder.iterdir():
            if neighbour.is_symlink():
                self._links.add(neighbour)
            else:
                self._seen.setdefault(neighbour, not file.is_relative_to(neighbour))


def _is_folder(path: Path) -> bool:
    return os.access(path, os.F_OK) and path.is_dir()


def _links_to(path: Path) -> Iterator[Path]:
    """Links are made again inside, so that each folder is mounted, and covered, in one place only."""
    for step in (*path.parents, path):
        if step.is_symlink():
            link = step.parent.resolve() / step.name
            yield link
            yield from _links_to(link.parent / link.readlink())


def _host_sockets() -> Iterator[Path]:
    """A read-only mount does not stop a connection."""
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").split("\n")
    names = {line.split(maxsplit=7)[-1] for line in lines if " /" in line}
    return (Path(name) for name in names if name.startswith("/"))


# MERGED: The folders that every kernel needs: the system's, the GPU toolkits' and Python's.


# Not the whole of /etc or /opt, where deployments keep their passwords.
_SYSTEM = {
    "/": "usr bin sbin lib lib32 lib64 nix/store",
    "/etc": "ld.so.* alternatives OpenCL vulkan clang python3* passwd group nsswitch.conf hosts localtime",
    "/opt": "cuda* nvidia rocm* amdgpu* intel",
    "/sys": "bus class dev devices module",
}
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH", "LD_LIBRARY_PATH")


def needed_folders() -> list[Path]:
    system = [
        path for root, names in _SYSTEM.items() for name in names.split() for path in Path(root).glob(name)
    ]
    toolkits = [folder for name in _TOOLKIT_VARIABLES for folder in os.environ.get(name, "").split(":")]
    return [*system, *(Path(name) for name in [*toolkits, *_python_folders()] if name.startswith("/"))]


def _python_folders() -> Iterator[str]:
    yield from (sys.executable, sys.prefix, sys.base_prefix, sys.base_exec_prefix, str(Path(__file__).parent))
    # The first is the script's folder or the current one, which a kernel's Python does not search.
    search_path = sys.path if sys.flags.safe_path else sys.path[1:]
    yield from search_path
    for distribution in distributions(path=search_path):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield from _packages(distribution) or [unquote(urlsplit(origin["url"]).path)]


def _packages(distribution: Distribution) -> list[str]:
    """Less than the whole checkout, which may hold a .env file."""
    specs = filter(None, map(find_spec, (distribution.read_text("top_level.txt") or "").split()))
    return [path for spec in specs for path in spec.submodule_search_locations or [spec.origin or ""]]
