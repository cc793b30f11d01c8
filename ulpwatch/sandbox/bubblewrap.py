"""Builds bubblewrap's command line: the namespaces, and which of the host's files a kernel can see."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ulpwatch.sandbox.policy import Bubblewrap

# Older versions of bubblewrap lack these.
NEWER_OPTIONS = ("--size", "--disable-userns")

# No --new-session: the process has no terminal, and must stay in the group that is killed.
_CONFINEMENT = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--as-pid-1"]
_GPU_NODES = ("nvidia*", "kfd", "dri", "dxg", "accel", "mali*")
# Root can write to these even without capabilities. A container may also mask other GPUs in `driver`.
_READ_ONLY_PROC = ("sys", "sysrq-trigger", "driver")
_MACHINE_PROC = (
    "sys",
    "driver",
    "cpuinfo",
    "meminfo",
    "stat",
    "devices",
    "modules",
    "filesystems",
    "version",
)
# Each kernel gets a private tmpfs at these paths.
SCRATCH = (Path("/tmp"), Path("/dev/shm"))

# Not the whole of /etc or /opt, where deployments keep their passwords.
_SYSTEM_FOLDERS = {
    "/": "usr bin sbin lib lib32 lib64 nix/store",
    "/etc": "ld.so.* alternatives OpenCL vulkan clang python3* passwd group nsswitch.conf hosts localtime",
    "/opt": "cuda* nvidia rocm* amdgpu* intel",
    "/sys": "bus class dev devices module",
}
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH", "LD_LIBRARY_PATH")


def bubblewrap_command(bubblewrap: Bubblewrap, folder: Path, scratch_bytes: int) -> list[str]:
    """The prefix of a command that may write only to `folder`, and to a private /tmp and /dev/shm."""
    view = _FileView(bubblewrap.shown, [*bubblewrap.hidden, *_host_sockets()])
    mounts = view.mounts()
    size = ["--size", str(scratch_bytes)] if "--size" in bubblewrap.newer_options else []
    mounts |= {path: [*size, "--tmpfs"] for path in SCRATCH}
    mounts |= {Path("/proc"): ["--proc" if bubblewrap.mounts_proc else "--dir"], Path("/dev"): ["--dev"]}
    proc_files = _READ_ONLY_PROC if bubblewrap.mounts_proc else _MACHINE_PROC
    mounts |= {Path("/proc", name): ["--ro-bind-try", f"/proc/{name}"] for name in proc_files}
    mounts |= {path: ["--dev-bind", str(path)] for name in _GPU_NODES for path in Path("/dev").glob(name)}
    mounts[folder] = ["--bind", str(folder)]
    command = [bubblewrap.program, *_CONFINEMENT, "--chdir", str(folder)]
    if "--disable-userns" in bubblewrap.newer_options:
        command.append("--disable-userns")
    # Sorting mounts each folder before its contents.
    for path, option in sorted(mounts.items()):
        command += [*option, str(path)]
    # These are tmpfs mounts with no size limit, so writing to them could exhaust memory.
    for path in dict.fromkeys([*view.masked_folders, Path("/dev"), Path("/")]):
        if path not in SCRATCH:
            command += ["--remount-ro", str(path)]
    return [*command, "--"]


def needed_folders() -> list[Path]:
    """The folders that every kernel needs: the system's, the GPU toolkits' and Python's."""
    system = [
        path
        for root, names in _SYSTEM_FOLDERS.items()
        for name in names.split()
        for path in Path(root).glob(name)
    ]
    toolkits = [folder for name in _TOOLKIT_VARIABLES for folder in os.environ.get(name, "").split(":")]
    return [*system, *(Path(name) for name in [*toolkits, *_python_folders()] if name.startswith("/"))]


class _FileView:
    """The mounts that show some paths and hide others. The innermost path decides, and hidden wins a tie."""

    def __init__(self, shown: Iterable[Path], hidden: Iterable[Path]) -> None:
        present = [path for path in shown if os.access(path, os.R_OK)]
        self._links = {link for path in present for link in _links_to(path)}
        self._hidden = {path.resolve() for path in hidden}
        self._visible = {path.resolve(): True for path in present}
        self._visible |= dict.fromkeys([*SCRATCH, *self._hidden], False)
        for path in self._hidden:
            if self._parent_is_visible(path) and not _is_folder(path):
                self._hide_file(path)
        self.masked_folders = [
            path
            for path, visible in self._visible.items()
            if not visible and self._parent_is_visible(path) and _is_folder(path)
        ]

    def mounts(self) -> dict[Path, list[str]]:
        """Maps each mount point to the bubblewrap option that creates it."""
        links = [link for link in self._links - self._hidden if not self._parent_is_visible(link)]
        binds = [
            path for path, visible in self._visible.items() if visible and not self._parent_is_visible(path)
        ]
        return {
            **{link: ["--symlink", str(link.readlink())] for link in links},
            **{path: ["--ro-bind-try", str(path)] for path in binds},
            **{path: ["--tmpfs"] for path in self.masked_folders},
        }

    def _parent_is_visible(self, path: Path) -> bool:
        return next((self._visible[parent] for parent in path.parents if parent in self._visible), False)

    def _hide_file(self, file: Path) -> None:
        """Hides a file by masking its folder and showing its neighbours one by one.

        A mount over the file alone would leave visible a database journal that is created later.
        """
        folder = next(parent for parent in file.parents if os.access(parent, os.R_OK))
        self._visible[folder] = False
        for neighbour in folder.iterdir():
            if neighbour.is_symlink():
                self._links.add(neighbour)
            else:
                self._visible.setdefault(neighbour, not file.is_relative_to(neighbour))


def _is_folder(path: Path) -> bool:
    return os.access(path, os.F_OK) and path.is_dir()


def _links_to(path: Path) -> Iterator[Path]:
    """The symbolic links on the way to `path`.

    They are recreated in the sandbox, so that each real folder is mounted or masked in only one place.
    """
    for step in (*path.parents, path):
        if step.is_symlink():
            link = step.parent.resolve() / step.name
            yield link
            yield from _links_to(link.parent / link.readlink())


def _host_sockets() -> Iterator[Path]:
    """The host's Unix sockets. They must be hidden, since a read-only mount does not stop a connection."""
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").split("\n")
    names = {line.split(maxsplit=7)[-1] for line in lines if " /" in line}
    return (Path(name) for name in names if name.startswith("/"))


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
    """The package folders of an editable install. The rest of its checkout may hold a .env file."""
    specs = filter(None, map(find_spec, (distribution.read_text("top_level.txt") or "").split()))
    return [path for spec in specs for path in spec.submodule_search_locations or [spec.origin or ""]]
