"""The cases of examples/cuda.toml, through the `cuda` backend."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.gpu.row import Machine, Report, Row, gpus_for
from ulpwatch.cases.plan import plan_point
from ulpwatch.cases.run_plan import plan_run
from ulpwatch.cases.schema import Case
from ulpwatch.cases.suite import read_suite
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.runner import KernelRunner

_SUITE = Path(__file__).parents[2] / "examples" / "cuda.toml"
_STAND_IN = 90


def _run(machine: Machine, _: Row, point, kernel: dict, dtype: str) -> Report | None:
    if not machine.is_gpu:
        from ulpwatch.backends.cuda_launch import compile_kernel

        compile_kernel(kernel, dtype, _STAND_IN)
        return None
    with closing(KernelRunner()) as runner:
        result = run_case(plan_point(point, {}.get), {}.__getitem__, runner).to_dict()
    if result["report"] is None:
        raise RuntimeError(result["error"]["message"])
    return result["report"]


def _rows() -> Iterator[Row]:
    for case in read_suite(_SUITE).cases:
        given = case.model_dump(exclude_unset=True)
        # The wmma kernel takes its sum in order, so its very bits are known.
        for rule in ("auto", "matrix_unit") if case.name == "wmma-gemm" else ("auto",):
            for planned in plan_run([Case.parse({**given, "checks": [{"rule": rule}]})], {}.get):
                point = planned.point
                yield Row(
                    f"CUDA example {point.name}",
                    partial(_run, point=point, kernel=given["kernel"], dtype=point.dtype),
                    f"NVRTC, compiled for sm_{_STAND_IN}",
                    rule=rule,
                    is_fault=case.name.startswith("bug-"),
                    architectures=gpus_for(point.dtype),
                )


ROWS = list(_rows())
