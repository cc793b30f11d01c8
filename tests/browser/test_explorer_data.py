"""The explorer's tiles and readouts, held to NumPy and to the verdict."""

import base64
import math
import zlib
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulpwatch
from tests.kernels import add_case
from ulpwatch.html.explorer import planes
from ulpwatch.html.explorer.embedding import offline_embedding, readouts
from ulpwatch.html.explorer.layers import (
    INFINITY,
    NAN,
    REJECTED,
    UNWRITTEN,
    VIEWS,
    Elements,
    layer_names,
    rebuild_element_rules,
)
from ulpwatch.html.explorer.planes import Plane
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.rounding import round_to
from ulpwatch_server.results.explorer_writer import tensor_ids_of
from ulpwatch_server.storage.store import TensorStore

PROJECT = "explorer-data"


def elements(actual, expected, checks=None):
    report = ulpwatch.compare(actual, expected, checks=checks).to_dict()
    return Elements(actual.ravel(), expected.ravel(), report, rebuild_element_rules(report))


def fetch(server, result, kind, plane, view="allowance", level=0, row=0, col=0, **more):
    query = {"plane": str(plane), "view": view, "level": level, "row": row, "col": col, **more}
    return httpx.get(f"{server.url}/results/{result['id']}/explorer/{kind}", params=query, trust_env=False)


def tile(*arguments, **options):
    sheet = fetch(*arguments, **options).raise_for_status().json()
    return {
        name: np.frombuffer(
            zlib.decompress(base64.b64decode(text)), "u1" if name == "marks" else "f4"
        ).reshape(sheet["shape"])
        for name, text in sheet["layers"].items()
    }


def verify(server, **case):
    tensors = {k: server.upload(v, PROJECT) for k, v in case.items() if isinstance(v, np.ndarray)}
    (result,) = server.results(server.submit({"name": "case", **case, **tensors}, project=PROJECT)).values()
    return result


@settings(max_examples=60)
@given(st.lists(st.integers(1, 9), max_size=4), st.integers(0, 3), st.integers(0, 3), st.integers(0, 99))
def test_a_cell_is_the_worst_of_its_elements(shape, down, across, seed):
    actual, expected = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    actual, expected = np.asarray(actual), np.asarray(expected)
    plane, cell = Plane.whole(tuple(shape)), (2**down, 2**across)
    pooled = elements(actual, expected).pooled(plane, plane.full_region, cell, layer_names(VIEWS))
    error = np.zeros(plane.rows * plane.columns)
    error[: actual.size] = actual.ravel().astype(float) - expected.ravel()
    error = error.reshape(plane[:2])
    for row, column in np.ndindex(pooled["marks"].shape):
        inside = error[row * cell[0] :, column * cell[1] :][: cell[0], : cell[1]].ravel()
        worst = inside[np.abs(inside).argmax()]
        assert pooled["signed"][row, column] == np.float32(worst)
        assert pooled["absolute"][row, column] == np.float32(abs(worst))
        assert float(pooled["actual"][row, column]) - float(pooled["expected"][row, column]) == worst


@given(st.integers(0, 30), st.integers(0, 30), st.integers(0, 7))
def test_up_to_2_to_the_26_no_tile_reads_more_than_the_limit(down, across, extra):
    plane = Plane.matrix(2 ** min(down, 26), max(1, 2 ** min(across, max(0, 26 - down)) - extra))
    raw_levels = range(plane.top_level + 1 if plane.overview_level is None else plane.overview_level)
    for level in raw_levels:
        assert math.prod(map(len, plane.region(level, 0, 0, planes.TILE_CELLS))) <= planes.RAW_ELEMENTS


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_measured(dtype):
    expected = round_to(np.array([1.0, 1, 0]), DTYPES[dtype])
    actual = round_to(np.array([1.0, 0, 0]), DTYPES[dtype])
    found = elements(actual, expected, [{"rule": "exact"}])
    layers = found.measure(np.arange(3), layer_names(VIEWS))
    assert (layers["marks"].tolist(), layers["signed"].tolist()) == ([0, REJECTED, 0], [0, -1, 0])
    texts = readouts(found, np.arange(3))
    assert texts["ulps"][0] == "0"
    assert set(texts["actual_bits"][1]) <= set("0 ")


def test_readouts_are_exact():
    wide = readouts(elements(np.array([2**64 - 1], np.uint64), np.array([2], np.uint64)), np.arange(1))
    assert (wide["actual"], wide["error"], wide["ulps"]) == (
        [str(2**64 - 1)],
        [str(2**64 - 3)],
        [str(2**64 - 3)],
    )
    single = readouts(elements(np.array([0.1], np.float32), np.array([1 / 3])), np.arange(1))
    assert (single["actual"], single["expected"]) == (["0.100000001"], ["0.333333333"])
    double = readouts(elements(np.array([0.1 + 0.2]), np.array([0.3])), np.arange(1))
    assert (double["actual"], double["ulps"]) == (["0.30000000000000004"], ["1"])
    assert (double["actual_bits"], double["expected_bits"]) == (["3fd3333333333334"], ["3fd3333333333333"])


@pytest.mark.parametrize(
    ("dtype", "fields", "bits_of_one"),
    [
        ("float4_e2m1fn", [1, 2, 1], "2"),
        ("float6_e3m2fn", [1, 3, 2], "0c"),
        ("float8_e8m0fnu", [8], "7f"),
        ("int4", [4], "1"),
        ("int16", [8, 8], "0001"),
        ("complex64", [1, 8, 23], "3f800000 00000000"),
    ],
)
def test_the_bits_shown_are_the_dtypes_own(dtype, fields, bits_of_one):
    one = np.ones(1, DTYPES[dtype])
    assert offline_embedding(ulpwatch.compare(one, one), one, one)["data"]["bit_fields"] == fields
    assert readouts(elements(one, one), np.arange(1))["actual_bits"] == [bits_of_one]


def test_errors_beyond_float32_stay_finite_and_visible():
    found = elements(np.array([1e-300, 1e300, 0]), np.zeros(3), [{"rule": "exact"}])
    tiny, huge, none = found.measure(np.arange(3), ["absolute"])["absolute"]
    assert none == 0 < tiny < huge < np.inf


def test_only_unwanted_nans_and_infinities_are_marked():
    actual, expected = np.array([[np.nan, np.inf, 1, -np.inf, np.nan], [1, 1, np.nan, -np.inf, np.nan]])
    marks = elements(actual, expected, [{"rule": "exact"}]).measure(np.arange(5), [])["marks"]
    assert marks.tolist() == [NAN | REJECTED, INFINITY | REJECTED, NAN | REJECTED, 0, 0]


def test_an_unwritten_row_is_marked(server):
    result = verify(server, **add_case(before="M--;", dims={"M": 5, "N": 7}))
    marks = tile(server, result, "tile", Plane.matrix(5, 7))["marks"]
    assert marks.tolist() == [[0] * 7] * 4 + [[UNWRITTEN | REJECTED] * 7]


@pytest.mark.parametrize(
    "rule", [{"rule": "auto"}, {"rule": "ulp", "max": 3}, {"rule": "allclose", "rtol": 1.3e-6}]
)
def test_what_shows_as_rejected_is_what_the_verdict_rejected(server, rule):
    x = np.random.default_rng(0).standard_normal((20, 30), np.float32)
    actual = np.exp(x) * np.linspace(1, 1 + 4e-6, 30, dtype=np.float32)
    inputs = {"x": server.upload(x, PROJECT)}
    result = verify(server, op="exp", inputs=inputs, actual=actual, checks=[rule], print_max=-1)
    layers = tile(server, result, "tile", Plane.matrix(20, 30))
    listed = [entry["index"] for entry in result["report"]["listing"]["entries"]]
    assert 0 < len(listed) < x.size
    assert np.argwhere(layers["allowance"] > 1).tolist() == np.argwhere(layers["marks"]).tolist() == listed


def test_an_allowance_that_was_not_kept_is_not_guessed(server):
    ones = np.ones((3, 4), np.float32)
    result = verify(server, actual=ones, expected=ones, elements_to_validate=2)
    assert fetch(server, result, "tile", Plane.matrix(3, 4)).status_code == 422
    assert not tile(server, result, "tile", Plane.matrix(3, 4), "absolute")["absolute"].any()
    page = httpx.get(f"{server.url}/results/{result['id']}", trust_env=False)
    assert "since only a sample was judged" in page.text


@pytest.fixture(scope="module")
def large(server):
    """Both its slices and the whole are too large to be read for one tile."""
    expected = np.zeros((2, 1030, 1100), np.int8)
    actual = expected.copy()
    actual[1, 1029, 1099], actual[0, 515, 3] = 7, -1
    return verify(server, actual=actual, expected=expected)


@pytest.mark.parametrize(
    ("plane", "place", "value"),
    [
        (Plane.whole((2, 1030, 1100)), (2059, 1099), 7),
        (Plane.slice_at((2, 1030, 1100), (1, 0, 0)), (1029, 1099), 7),
        (Plane(1100, 1030, 1, 1100), (3, 515), -1),
    ],
    ids=["folded", "stored slice", "transposed slice"],
)
def test_one_bad_element_shows_at_every_level(server, large, plane, place, value):
    assert plane.overview_level is not None
    for level in range(plane.top_level + 1):
        cell = [x // extent for x, extent in zip(place, plane.cell(level), strict=True)]
        (row, down), (col, across) = (divmod(x, planes.TILE_CELLS) for x in cell)
        layers = tile(server, large, "tile", plane, "values", level, row, col)
        assert (layers["actual"][down, across], layers["marks"][down, across]) == (value, REJECTED)
        assert fetch(server, large, "element", plane, "ulp", level, *cell).json()["actual"] == str(value)


def test_all_that_a_result_stored_can_be_found(server, large):
    columns = "heatmap_id", "actual_id", "expected_id", "explorer_id"
    (row,) = server.sql(f"SELECT {', '.join(columns)} FROM results WHERE id = ?", large["id"])
    figures = SimpleNamespace(**dict(zip(columns, row, strict=True)))
    ids = tensor_ids_of(TensorStore(str(server.data / "tensors")), figures)
    assert len(ids - set(row)) == 2
    assert ids <= {key for (key,) in server.sql("SELECT id FROM tensors")}


@pytest.mark.parametrize(
    "wrong",
    [
        {"plane": "2,x"},
        {"plane": "0,5,5,1,0"},
        {"plane": "2266000,2266000,1,1,0"},
        {"plane": "2,2,2,1,2266000"},
        {"view": "pretty"},
        {"level": 57},
        {"row": 9000},
        {"col": -1},
    ],
)
@pytest.mark.parametrize("kind", ["tile", "element"])
def test_a_window_that_makes_no_sense_is_refused(server, large, kind, wrong):
    assert fetch(server, large, kind, **{"plane": Plane.matrix(2060, 1100), **wrong}).status_code == 422


@pytest.mark.parametrize("remote", [False, True])
def test_a_store_maps_its_tensors(tmp_path, remote):
    store = TensorStore(f"memory:/{tmp_path}" if remote else str(tmp_path))
    for tensor in (np.arange(12.0).reshape(3, 4), np.array(2, DTYPES["bfloat16"])):
        mapped = store.mapped(store.put(tensor))
        matrix = np.atleast_2d(tensor)
        window = mapped.window(*map(range, matrix.shape))
        assert (window.dtype, window.tolist()) == (tensor.dtype, matrix.tolist())


def test_a_file_that_was_cut_short_is_not_mapped(tmp_path):
    store = TensorStore(str(tmp_path))
    key = store.put(np.ones(5))
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(OSError, match="damaged"):
        store.mapped(key)
