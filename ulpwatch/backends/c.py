"""C, C++ and assembly kernels, as a shared library that is compiled here or that the team built."""

import ctypes
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from ulpwatch.backends import project
from ulpwatch.backends.base import BUILD_FOLDER, Backend, Call, Device, Loaded, c_values, check_entry
from ulpwatch.backends.own_libraries import OwnLibraries
from ulpwatch.backends.probing import host_environment, try_route
from ulpwatch.errors import InputError, NoVerdictError
from ulpwatch.jsonable import Json

SOURCE_SUFFIXES = {
    ".c": "c",
    **dict.fromkeys((".cc", ".cpp", ".cxx", ".c++", ".C"), "c++"),
    **dict.fromkeys((".s", ".S"), "assembly"),
}
CXX_HEADER_SUFFIXES = (".hh", ".hpp", ".hxx")
_COMPILERS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}
# Without the last flag, a kernel's call to its own `step` or `round` would reach the C library's.
_DEFAULT_FLAGS = ["-O2", "-shared", "-fPIC", "-fno-semantic-interposition"]
# How GCC, collect2 and Clang report that one of their subprocesses got SIGKILL.
_KILLED = re.compile(r"Killed signal terminated program|terminated with signal 9\b|execute command: Killed")
_LINK_FLAG = re.compile(r"-(l|L|Wl,|shared$)")
_AS_CXX = re.compile(r"-x\0?c\+\+(\0|$)")
# The start of a mangled name, or of one in the C++ runtime, in a table of symbols.
_CXX_SYMBOL = re.compile(rb"\0_?(_Z[A-Za-z]|__gxx_personality|__cxa_(guard|throw|pure))")
_PROBE = "void twice(float *x, float *out) { for (int i = 0; i < 4; i++) out[i] = 2 * x[i]; }"


class _SymbolInfo(ctypes.Structure):
    """The C library's Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def load(kernel: Json, dtype: str) -> Loaded:
    environment = host_environment()
    if "library" in kernel:
        library = project.located(kernel["library"])
    else:
        flags = [*_DEFAULT_FLAGS, f"-DULPWATCH_{dtype.upper()}", *kernel.get("flags", [])]
        library, version_file = f"{BUILD_FOLDER}/kernel.so", Path(BUILD_FOLDER, "compiler")
        if not Path(library).exists():
            version_file.parent.mkdir(exist_ok=True)
            version_file.write_text(_compile(kernel, flags, "built.so"), encoding="utf-8")
            Path("built.so").rename(library)
        environment |= {"compiler": version_file.read_text(encoding="utf-8"), "flags": shlex.join(flags)}
    function = _entry_point(kernel, library)
    if not (home := _file_of(function)).is_relative_to(Path.cwd()):
        if kernel.keys() & {"source", "sources", "library"} or project.library_files(kernel):
            # Or a kernel that lacks `entry` would pass, on the strength of a library that it links with.
            raise NoVerdictError("compile", f"{_no_entry(kernel)}. The one in {home} is not its own.")
        environment["library"] = str(home.resolve())

    def launch(call: Call) -> None:
        base = ctypes.addressof(ctypes.c_char.from_buffer(call.memory))
        function(*c_values(call, lambda name: base + call.buffers[name].offset))

    return Loaded(launch, environment)


def probe() -> list[Device]:
    return [try_route(BACKEND, {"source": _PROBE, "entry": "twice"})]


def check(kernel: Json) -> None:
    check_entry(kernel)
    if "library" in kernel:
        for key in ("source", "sources", "include", "flags"):
            if key in kernel:
                message = "`library` is already built; to link sources with it, name it in `libraries`"
                raise InputError(message, key)
        for number, library in enumerate(kernel.get("libraries", [])):
            if library not in project.shared_objects(kernel):
                message = "beside `library`, this lists only the paths of shared objects that it needs"
                raise InputError(message, f"libraries[{number}]")
    elif "source" not in kernel and not (kernel.get("sources") or kernel.get("libraries")):
        raise InputError("the c backend needs this key, or `sources`, `library` or `libraries`", "source")
    for number, path in enumerate(kernel.get("sources", [])):
        if Path(path).suffix not in SOURCE_SUFFIXES:
            message = f"expected a file that ends in {', '.join(SOURCE_SUFFIXES)}, got {path!r:.80}"
            raise InputError(message, f"sources[{number}]")


def _compile(kernel: Json, flags: list[str], output: str) -> str:
    """Builds a shared library, and returns the compiler's version. With any C++, its compiler links."""
    sources = _sources(kernel)
    languages = [SOURCE_SUFFIXES[Path(path).suffix] for path in sources]
    # Left among the flags, it would apply to the libraries that follow and not to the sources.
    if _AS_CXX.search(joined := "\0".join(flags)):
        flags = list(filter(None, _AS_CXX.sub("", joined).split("\0")))
        languages = ["c++" if language == "c" else language for language in languages]
    flags = [*project.include_flags(kernel), *flags]
    if "assembly" in languages and sys.platform == "linux":
        # Assembly asks for an executable stack by default, and recent loaders refuse that.
        flags.append("-Wa,--noexecstack")
    linker = "c++" if "c++" in languages or _links_cxx_objects(kernel) else "c"
    if linker == "c++":
        for number, path in enumerate(sources):
            if languages[number] != "c++":
                own = [x for x in flags if not (_LINK_FLAG.match(x) or _is_standard(x, "c++"))]
                sources[number] = f"source-{number}.o"
                print(_run_compiler("c", ["-c", path, *own, "-o", sources[number]]), end="")
        flags = [flag for flag in flags if not _is_standard(flag, "c")]
    print(_run_compiler(linker, [*sources, *flags, *_link_flags(kernel), "-o", output]), end="")
    return _run_compiler(linker, ["--version"]).partition("\n")[0]


def _links_cxx_objects(kernel: Json) -> bool:
    """An archive, unlike a shared object, does not say that it needs the C++ runtime."""
    archives = set(project.library_files(kernel)).difference(project.shared_objects(kernel))
    return any(_CXX_SYMBOL.search(Path(project.located(path)).read_bytes()) for path in archives)


def _sources(kernel: Json) -> list[str]:
    """The files to compile. `source` is C, unless it has a path whose suffix says otherwise."""
    main = kernel.get("source_path", "")
    if Path(main).suffix in SOURCE_SUFFIXES:
        first = [project.located(main)]
    elif "source" in kernel or not kernel.get("sources"):
        suffix = ".cpp" if main.endswith(CXX_HEADER_SUFFIXES) else ".c"
        first = [project.located(main + suffix) if main else "kernel.c"]
        Path(first[0]).write_text(kernel.get("source", ""), encoding="utf-8")
    else:
        first = []
    return list(dict.fromkeys([*first, *map(project.located, kernel.get("sources", []))]))


def _is_standard(flag: str, language: str) -> bool:
    return flag.startswith("-std=") and ("++" in flag) == (language == "c++")


def _link_flags(kernel: Json) -> list[str]:
    libraries = [
        project.located(name) if project.is_library_file(name) else f"-l{name}"
        for name in kernel.get("libraries", [])
    ]
    if libraries and sys.platform == "linux":
        # `entry` may lie in a library that nothing else refers to, and archives may refer to each other.
        wanted = f"-Wl,--no-as-needed,--undefined={kernel['entry']},--start-group"
        libraries = [wanted, *libraries, "-Wl,--end-group"]
    # The last does for calls between sources what -fno-semantic-interposition does within one.
    return [*libraries, "-lm", *["-Wl,-Bsymbolic"] * (sys.platform == "linux")]


def _run_compiler(language: str, arguments: list[str]) -> str:
    variable, default = _COMPILERS[language]
    command = [*shlex.split(os.environ.get(variable) or default), *arguments]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    except OSError as error:
        message = f"cannot run the {language.upper()} compiler {command[0]!r}: {error.strerror}."
        raise NoVerdictError("infrastructure", f"{message} Install one, or set {variable}.") from None
    output = done.stdout.decode(errors="replace")
    if done.returncode == -signal.SIGKILL or (done.returncode and _KILLED.search(output)):
        raise NoVerdictError("infrastructure", "SIGKILL ended the compiler; was memory short?")
    if done.returncode:
        raise NoVerdictError("compile", output or f"{command[0]} exited with status {done.returncode}")
    return output


def _entry_point(kernel: Json, library: str) -> Any:
    # A built library's own functions must come before those of the same name that Python has loaded. That
    # would also bypass what is preloaded, such as a sanitiser.
    is_built = "library" in kernel or project.shared_objects(kernel)
    own_first = getattr(os, "RTLD_DEEPBIND", 0) if is_built and not os.environ.get("LD_PRELOAD") else 0
    is_linked = "library" not in kernel and sys.platform == "linux"
    own, listed = OwnLibraries(kernel), [project.located(path) for path in project.shared_objects(kernel)]
    try:
        # The loader finds the rest in its own order, which decides whose function of a name is called.
        for path in reversed(listed):
            if not (own.is_needed(path) or is_linked):
                ctypes.CDLL(path, os.RTLD_GLOBAL | own_first)
        function = ctypes.CDLL(library, own_first)[kernel["entry"]]
    except OSError as error:
        message = str(error).replace(f"{BUILD_FOLDER}/kernel.so", "the kernel does not load")
        if "cannot open shared object" in message:
            message += ". If your build makes it, list it in `libraries`."
        raise NoVerdictError("compile", message) from None
    except AttributeError:
        raise NoVerdictError("compile", _no_entry(kernel)) from None
    for path in listed:
        own.require_no_other_copy(path)
    function.restype = None
    return function


def _no_entry(kernel: Json) -> str:
    return (
        f'the kernel has no function {kernel["entry"]!r}, or it is static, hidden, or C++ without extern "C"'
    )


def _file_of(function: Any) -> Path:
    found = _SymbolInfo()
    ctypes.CDLL(None).dladdr(function, ctypes.byref(found))
    return Path(os.path.normpath(Path.cwd() / os.fsdecode(found.file)))


BACKEND = Backend(
    "c",
    required=("entry", "args"),
    optional=("source", "sources", "library", "libraries", "flags"),
    load=load,
    probe=probe,
    check=check,
    in_host_memory=True,
    compiles=True,
    language="c",
    loads_shared_objects=True,
)
