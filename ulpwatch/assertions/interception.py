"""Sees each call of the testing libraries' assertions, without importing those libraries.

A function's code is replaced in place. So every reference to it is covered, however early it was taken: an
import by name, an alias, a `functools.partial` or a default argument.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, update_wrapper
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from inspect import signature
from pathlib import PurePath
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ulpwatch.limits import MAX_NAME_LENGTH

# By the module that defines them. PyTorch's `assert_allclose` is seen when it calls `assert_close`.
ASSERTIONS = {
    "numpy.testing._private.utils": (
        "assert_allclose",
        "assert_almost_equal",
        "assert_approx_equal",
        "assert_array_almost_equal",
        "assert_array_almost_equal_nulp",
        "assert_array_equal",
        "assert_array_less",
        "assert_array_max_ulp",
        "assert_equal",
    ),
    "torch.testing._comparison": ("assert_close",),
    "triton.testing": ("assert_close",),
}


class Site(NamedTuple):
    """An assertion, such as `numpy.testing.assert_allclose`, and the line of the test that calls it."""

    assertion: str
    file: str
    line: int

    def location(self, root: str) -> str:
        """`file:line`, relative to the folder `root`. A file elsewhere has only its name."""
        path = PurePath(self.file)
        file = str(path.relative_to(root) if path.is_relative_to(root) else path.name)
        # A server takes one line of limited length, and would refuse the whole run.
        return f"{file if file.isprintable() else ascii(file)}:{self.line}"[-MAX_NAME_LENGTH:]


# Takes a call's site, its arguments, and the error if it failed. It must keep no reference to the last three.
Listener = Callable[[Site, Sequence[Any], dict[str, Any], AssertionError | None], object]


class _ThreadState(threading.local):
    # The assertions call each other, and only the outermost call is the user's.
    in_assertion = False


_thread = _ThreadState()


class _Messenger:
    """Passes calls on to the listener, and lets nothing that happens there reach the test."""

    def __init__(self, listener: Listener) -> None:
        def tell(assertion: str, *call: Any) -> None:
            # Not `suppress`, which would add a twentieth to the time of a small assertion.
            try:  # noqa: SIM105
                listener(site_of(assertion, sys._getframe(3)), *call)
            except Exception:
                pass

        self.tell = tell

    def hide_from(self, dynamo: ModuleType) -> None:
        """Inside a compiled function, `torch.compile` would compile the listener too."""
        self.tell = dynamo.disable(self.tell)


@contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    """Tells `listener` of each assertion once the original has decided it."""
    messenger = _Messenger(listener)
    with ExitStack() as undo:
        undo.enter_context(when_imported("torch._dynamo", messenger.hide_from))

        def intercept(library: str, names: Sequence[str], module: ModuleType) -> None:
            for name in names:
                function = getattr(module, name, None)
                # New code must have as many free variables as the old, and a decorator's wrapper has some.
                while getattr(function, "__closure__", None):
                    function = getattr(function, "__wrapped__", None)
                if isinstance(function, FunctionType):
                    undo.enter_context(_rerouted(function, f"{library}.testing.{name}", messenger))

        for module, names in ASSERTIONS.items():
            undo.enter_context(when_imported(module, partial(intercept, module.partition(".")[0], names)))
        yield


def site_of(assertion: str, frame: FrameType) -> Site:
    """Goes up from `frame`, past helpers that wrap an assertion, to the line that a reader would look at."""
    while frame.f_back and _is_helper(frame):
        frame = frame.f_back
    return Site(assertion, frame.f_code.co_filename, frame.f_lineno)


def own_site(frame: FrameType) -> Site:
    """The site of the function of ulpwatch that the test called, from a frame inside it."""
    while frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("ulpwatch."):
        frame = frame.f_back
    return site_of(f"ulpwatch.{frame.f_code.co_name}", frame)


def _is_helper(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if name.startswith("test"):
        return False
    in_library = frame.f_globals.get("__name__", "").startswith(
        ("ulpwatch.", "typing_extensions", "warnings")
    )
    return in_library or "assert" in name or "__tracebackhide__" in frame.f_code.co_varnames


def _stand_in(*args: Any, _ulpwatch: Callable[..., Any], **kwargs: Any) -> Any:
    """Runs with the library's globals, so it can name none of ours."""
    __tracebackhide__ = True
    return _ulpwatch(args, kwargs)


@contextmanager
def _rerouted(function: FunctionType, assertion: str, messenger: _Messenger) -> Iterator[None]:
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    vars(original).update(vars(function))

    def call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if _thread.in_assertion:
            return original(*args, **kwargs)
        _thread.in_assertion = True
        try:
            if assertion == "triton.testing.assert_close":
                args, kwargs = _with_cached_tolerances(args, kwargs)
            returned = original(*args, **kwargs)
        except AssertionError as error:
            messenger.tell(assertion, args, kwargs, error)
            raise
        else:
            messenger.tell(assertion, args, kwargs, None)
            return returned
        finally:
            _thread.in_assertion = False

    function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_ulpwatch": call}
    function.__code__ = _stand_in.__code__
    # For `inspect.getsource` and `inspect.getfullargspec`.
    vars(function).update(__wrapped__=original, __signature__=signature(original))
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
        function.__dict__ = vars(original)


def _with_cached_tolerances(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Triton's tolerances may be functions of the dtype. The listener gets the answers that Triton got."""
    args = [cache(x) if number in (2, 3) and callable(x) else x for number, x in enumerate(args)]
    return args, {
        key: cache(x) if key in ("atol", "rtol") and callable(x) else x for key, x in kwargs.items()
    }


@contextmanager
def when_imported(name: str, action: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls `action` with the module: now if it is loaded, and whenever it is loaded inside the block."""
    if module := sys.modules.get(name):
        action(module)
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]


class _Finder(NamedTuple):
    name: str
    action: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec, spec.loader, self.action)
                return spec
        return None


class _Loader(Loader):
    """Stands in for a module's loader until the module runs. The real one may serve other modules."""

    def __init__(self, spec: ModuleSpec, loader: Loader, action: Callable[[ModuleType], None]) -> None:
        self._spec, self._loader, self._action = spec, loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
