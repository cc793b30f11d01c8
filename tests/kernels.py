"""Small cases that many tests share."""

from contextlib import closing

from ulpwatch.cases.plan import plan_point
from ulpwatch.cases.run_plan import plan_run
from ulpwatch.cases.schema import Case
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.runner import KernelRunner

ADD_LOOP = (
    "for (int i = 0; i < M; i++) for (int j = 0; j < N; j++) out[i * ld + j] = a[i * N + j] + b[i * N + j];"
)
_HEADERS = "".join(f"#include <{name}.h>\n" for name in ("math", "signal", "stdio", "stdlib", "unistd"))


def add_case(name="add", after="", before="", flags=(), **changes):
    """A correct C kernel for a + b, with statements put before and after its loop."""
    signature = "void add(float *a, float *b, float *out, int M, int N, int ld)"
    source = f"{_HEADERS}{signature} {{ {before} {ADD_LOOP} {after} }}"
    arguments = ["a", "b", "out", "M", "N", "out.stride0"]
    return {
        "name": name,
        "op": "add",
        "dims": {"M": 5, "N": 7},
        "inputs": {"a": {"shape": ["M", "N"]}, "b": {"shape": ["M", "N"]}},
        "kernel": {"backend": "c", "source": source, "entry": "add", "args": arguments, "flags": list(flags)},
        **changes,
    }


def python_case(source, name="python", **changes):
    return add_case(name, kernel={"backend": "python", "source": f"import numpy as np\n{source}"}, **changes)


def plans(*cases):
    planned = plan_run([Case.parse(case) for case in cases], {}.get)
    return [plan_point(each.point, {}.get) for each in planned]


def run_all(*cases):
    with closing(KernelRunner()) as runner:
        return [run_case(plan, {}.__getitem__, runner).to_dict() for plan in plans(*cases)]


def run_one(case):
    (result,) = run_all(case)
    return result
