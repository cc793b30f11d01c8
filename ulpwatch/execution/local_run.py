"""Runs a suite's points on this machine, in a case process that is killed if one passes its limits."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from ulpwatch.cases.plan import plan_point
from ulpwatch.cases.suite import Suite
from ulpwatch.cases.sweep import Point
from ulpwatch.execution.case_process import CaseKilledError, CaseProcess, Save
from ulpwatch.execution.execute import run_case
from ulpwatch.execution.kernels.runner import KernelRunner
from ulpwatch.execution.result import CaseResult
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Tensors
from ulpwatch.tensors.layout import TensorType

# Points are sent in batches, since an exchange with the case process costs a third of a small case's time.
_BATCH_POINTS = 100
_BATCH_BYTES = 2**24


class _Runner:
    """Lives in the case process."""

    def __init__(self, files: Path, save: Save) -> None:
        self._save = save
        self._runner = KernelRunner(fetch_file=lambda identifier: np.fromfile(files / identifier, np.uint8))

    def run(self, point: Point, tensors: Tensors) -> Json:
        plan = plan_point(point, lambda identifier: TensorType.of(tensors[identifier]))
        return run_case(plan, tensors.__getitem__, self._runner, lambda x: self._save(x.to_dict())).to_dict()


@contextmanager
def case_process_for(suite: Suite) -> Iterator[CaseProcess]:
    """Started at once, so that it loads while the caller plans."""
    with tempfile.TemporaryDirectory(prefix="ulpwatch-files-") as folder:
        # The kernels' files go by id in a folder, so that they are not sent again for each batch.
        kernels = (kernel for case in suite.cases for kernel in case.kernels + case.references)
        for identifier in {key for kernel in kernels for key in kernel.file_ids}:
            suite.tensors[identifier].tofile(Path(folder, identifier))
        with closing(CaseProcess(partial(_Runner, Path(folder)))) as process:
            process.start()
            yield process


def run_points(process: CaseProcess, points: Iterable[Point], suite: Suite) -> Iterator[Json]:
    """Yields their results in order."""
    for batch in _batches(points, suite):
        for ending in process.call_each("run", batch):
            yield _result_of_kill(ending) if isinstance(ending, CaseKilledError) else ending


def _batches(points: Iterable[Point], suite: Suite) -> Iterator[list[tuple[Point, Tensors]]]:
    """A point with large tensors goes alone, so that no other is blamed for their memory."""
    batch: list[tuple[Point, Tensors]] = []
    batch_bytes = 0
    for point in points:
        tensors = {identifier: np.asarray(suite.tensors[identifier]) for identifier in point.case.tensor_ids}
        size = sum(tensor.nbytes for tensor in tensors.values())
        if len(batch) == _BATCH_POINTS or batch_bytes + size > _BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append((point, tensors))
        batch_bytes += size
    yield batch


def _result_of_kill(killed: CaseKilledError) -> Json:
    if killed.saved is None:
        return CaseResult(error=killed.reason).to_dict()
    result: Json = killed.saved
    killed.warn(result["report"])
    return result
