"""What a result costs in files and commits."""

import io

import numpy as np
import pytest
import sqlalchemy as sa
from PIL import Image

from tests.kernels import add_case, run_one
from tests.service.storage.lab import Lab
from tests.slots import local_slot
from ulpwatch.html.explorer.embedding import heatmap_sheet
from ulpwatch_server.db.reports import StoredReport
from ulpwatch_server.results.recording import Record
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run
from ulpwatch_server.storage.packing import rounded_up
from ulpwatch_server.storage.store import TensorStore

SINGLE = np.finfo(np.float32)
EDGES = [0, SINGLE.tiny, 1 - SINGLE.epsneg, 1, 1 + SINGLE.eps, SINGLE.max, np.inf, np.nan]


@pytest.mark.parametrize("seed", range(10))
def test_rounding_moves_no_cell_across_a_line(seed):
    random = np.random.default_rng(seed)
    cells = np.append(10 ** random.uniform(-37, 38, 996), random.choice(EDGES, 4)).astype(np.float32)
    cells = np.append(cells, np.float32(EDGES[:5])).reshape(5, -1)
    rounded = rounded_up(cells)
    assert rounded.dtype == np.float32
    for test in (np.isnan, np.isinf, lambda x: x == 0, lambda x: x > 1):
        assert np.array_equal(test(rounded), test(cells))
    assert not ((rounded < cells) | (rounded / np.float32(1.1001) > cells)).any()
    assert np.nanmax(rounded) == np.nanmax(cells)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("side", "files"), [(1, 0), (16, 0), (256, 1)])
def test_a_heatmap_comes_back_from_its_row_or_its_file(tmp_path, remote, side, files):
    store, record = TensorStore(f"memory:/{tmp_path}" if remote else str(tmp_path)), Record()
    cells = np.random.default_rng(0).random((side, side), np.float32)
    cells[-1, 1:3] = [np.nan, np.inf][: side - 1]
    found = store.get(record.keep_heatmap(store, cells))
    np.testing.assert_array_equal(found, rounded_up(cells), strict=True)
    assert len(record.tensors) == files
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= files * cells.nbytes / 3


def test_a_damaged_heatmap_is_noticed(tmp_path):
    store = TensorStore(str(tmp_path))
    key = Record().keep_heatmap(store, np.random.default_rng(0).random((256, 256), np.float32))
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(OSError, match="damaged"):
        store.get(key)


def test_a_small_pass_takes_one_commit_and_no_file(service):
    cases = [{"name": f"n{n}", "actual": {"values": [n]}, "expected": {"values": [n]}} for n in range(10)]
    run, jobs = submit_run(service, RunIn.parse({"project": "p", "cases": cases}))
    commits = []
    sa.event.listen(service.database.engine, "commit", commits.append)
    local_slot(service).verify_batch(run.id, [job.result_id for job in jobs])
    assert len(commits) == 1 + len(cases)
    assert list(service.settings.data.glob("tensors/*/*")) == []
    with service.database.reading() as session:
        assert session.scalars(sa.text("SELECT status FROM results")).all() == ["passed"] * 10


def test_a_large_pass_has_its_whole_report_and_a_small_row(service):
    case = add_case(dims={"M": 512, "N": 130})
    lab = Lab(service)
    stored = lab.verify(case)
    assert stored["report"] == run_one(case)["report"]
    assert lab.files() == {}
    with service.database.reading() as session:
        report, heatmap = session.execute(sa.text("SELECT report, heatmap_id FROM results")).one()
    assert len(report) + len(heatmap) < 1200
    sheet = heatmap_sheet(stored["report"], service.store.get(heatmap))
    assert list(sheet["cell"]) == [32, 16]
    assert Image.open(io.BytesIO(lab.get("/results/1/heatmap.png?size=1024").content)).size == (520, 1024)


def test_a_report_that_was_stored_compressed_still_opens():
    assert StoredReport().process_result_value("eLsHSFvdq0ZLz6heR6gDACTaDk4=", None) == {
        "passed": True,
        "warnings": [],
        "parts": {},
    }
