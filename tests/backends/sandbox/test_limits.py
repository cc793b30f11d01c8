"""Each loop here is bounded, so a limit that fails costs a failed test and nothing more."""

import threading
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from tests.backends.sandbox.running import limited, outcomes
from tests.kernels import add_case, plans
from tests.server import is_running, wait_for
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.channel import StoppedError
from ulpwatch.execution.kernels.runner import KernelRunner

SMALL = {"memory_bytes": 2**27, "processes": 16, "disk_bytes": 2**20, "output_bytes": 2**20}
HEADERS = [word for name in ("sys/mman", "sys/prctl", "string") for word in ("-include", f"{name}.h")]
MAP = "mmap(0, {}, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)"


def kernel(statements, name="add", **changes):
    return add_case(name, after=statements, flags=HEADERS, **changes)


def write(path, blocks):
    block = "static char block[4096];"
    return (
        f'{block} FILE *f = fopen({path}, "w"); for (int k = 0; k < {blocks}; k++) fwrite(block, 4096, 1, f);'
    )


@pytest.fixture(params=["bubblewrap", "none"])
def small(request, sandbox):
    return limited(sandbox if request.param == "bubblewrap" else replace(sandbox, bubblewrap=None), **SMALL)


@pytest.mark.parametrize(
    ("statements", "setting"),
    [
        (f"memset({MAP.format('1 << 28')}, 1, 1 << 28);", "MEMORY_BYTES"),
        (
            f"if (!fork()) {{ memset({MAP.format('1 << 28')}, 1, 1 << 28); }} sleep(20); _exit(0);",
            "MEMORY_BYTES",
        ),
        ("for (int i = 0; i < 24; i++) if (!fork()) { sleep(20); _exit(0); }", "PROCESSES"),
        (write('"one"', 512), "DISK_BYTES"),
        ("for (char name[] = \"a\"; *name < 'e'; ++*name) {" + write("name", 128) + "}", "DISK_BYTES"),
        ('for (int i = 0; i < 1 << 12; i++) printf("%1000d", i);', "OUTPUT_BYTES"),
    ],
    ids=["memory", "a child's memory", "processes", "one file", "many files", "output"],
)
def test_passing_a_limit_is_the_kernels_error(small, statements, setting):
    (error,) = outcomes(small, kernel(statements))
    assert error["kind"] == "crash"
    assert f"(ULPWATCH_SANDBOX_{setting})" in error["message"]


def test_files_in_tmp_count_as_memory(sandbox):
    filling = kernel(
        "for (char name[] = \"/tmp/a\"; name[5] < 'g'; name[5]++) {" + write("name", 2**13) + "}"
    )
    (error,) = outcomes(limited(sandbox, memory_bytes=2**27), filling)
    assert (error["kind"], "MEMORY_BYTES" in error["message"]) == ("crash", True)


def test_address_space_that_is_only_reserved_is_free(small):
    assert outcomes(small, kernel(f"if ({MAP.format('1L << 38')} == MAP_FAILED) abort();")) == ["passed"]


def test_a_case_after_a_breach_starts_afresh(small):
    sweep = kernel("if (N == 1) {" + write('"one"', 512) + "}", dims={"M": 2, "N": [1, 2]})
    first, second = outcomes(small, sweep)
    assert (first["kind"], second) == ("crash", "passed")


@pytest.mark.parametrize(
    ("statements", "kind", "words"),
    [
        ("raise(SIGSEGV);", "crash", "died of SIGSEGV"),
        ("exit(139);", "crash", "exited with status 139"),
        ("exit(137);", "crash", "exited with status 137"),
        ("raise(SIGKILL);", "infrastructure", "SIGKILL ended"),
    ],
)
def test_a_death_is_told_as_it_is_outside(sandbox, statements, kind, words):
    (error,) = outcomes(sandbox, kernel(statements))
    assert (error["kind"], words in error["message"]) == (kind, True)


def test_a_sandbox_that_does_not_start_is_not_the_kernels_fault(sandbox):
    (error,) = outcomes(replace(sandbox, bubblewrap=replace(sandbox.bubblewrap, shown=())), add_case())
    assert error["kind"] == "infrastructure"


def strays():
    return [x for x in psutil.Process().children(recursive=True) if is_running(x) and x.name() == "stray"]


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_process_that_left_the_group_ends_too(sandbox, ending):
    leaving = 'if (!fork()) { setsid(); prctl(PR_SET_NAME, "stray"); } sleep(60); _exit(0);'
    (plan,) = plans(kernel(leaving, timeout_s=50 if ending == "cancel" else 2))
    found = []
    with closing(KernelRunner(sandbox=sandbox)) as runner:

        def watch():
            found.extend(wait_for(strays, "the kernel's child", 30))
            if ending == "cancel":
                runner.stop.set()

        (watcher := threading.Thread(target=watch)).start()
        if ending == "cancel":
            with pytest.raises(StoppedError):
                run_case(plan, {}.__getitem__, runner)
        else:
            assert run_case(plan, {}.__getitem__, runner).error.kind == "timeout"
        watcher.join()
        (stray,) = found
        wait_for(lambda: not is_running(stray), "the child to end", 30)
