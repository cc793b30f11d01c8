"""Whatever one of our parsers is given, it returns a value or raises InputError."""

import base64
import contextlib
import copy
import json
import math
import os
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulpwatch
from tests.kernels import add_case
from tests.unit.client.test_ggml_output import as_csv, as_sql, case
from ulpwatch.cases.operands import bind_arguments
from ulpwatch.cases.reported import Packed
from ulpwatch.cases.run_plan import plan_run
from ulpwatch.cases.suite import read_suite
from ulpwatch.client.ci import detect
from ulpwatch.client.importing import read_runs
from ulpwatch.errors import InputError
from ulpwatch.html.explorer.planes import Plane
from ulpwatch.rules import RULES, parse_check_text
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.layout import parse_shape
from ulpwatch_server.results.check_form import read_check
from ulpwatch_server.runs.schemas import RunIn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")

ODD_WORDS = ["", " ", "\0", "\ud800", "²", "٣", "-", "0", "1", "-1", "7", "1.5", "1e999", "nan", "9" * 5000]
ODD_VALUES = [
    *ODD_WORDS,
    *(None, True, 0, -1, 2**31, 2**63, -(2**63), 2**127, 10**400, 0.5, 1e308, math.inf, math.nan),
    *([], [[]], [1, 2], [None], ["M"], [[1], [2, 3]], {}, {"a": {}}, "M", "out", "9**9**9", "M//0", "{"),
]


def text_of(*words, most=8):
    return st.lists(st.sampled_from([*words, *words, *ODD_WORDS]), max_size=most).map("".join)


def edited(text, *words):
    """The text with a few stretches replaced."""

    def apply(edits):
        changed = text
        for start, length, word in edits:
            changed = changed[:start] + word + changed[start + length :]
        return changed.encode(errors="surrogatepass")

    edit = st.tuples(st.sampled_from(range(len(text))), st.integers(0, 12), text_of(*words, most=2))
    return st.lists(edit, min_size=1, max_size=2).map(apply)


def or_refused():
    return contextlib.suppress(InputError)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    def write(name, content):
        (folder / name).write_bytes(content)
        return folder / name

    folder = tmp_path_factory.mktemp("parsers")
    return write


@given(text_of(",", "x", "X", "(", ")", "[", "3", "_", "+"))
def test_a_shape(text):
    with or_refused():
        shape = parse_shape(text)
        assert parse_shape(",".join(map(str, shape))) == shape


@pytest.mark.parametrize("read", [parse_check_text, lambda text: read_check(*text.split(":", 1))])
@given(data=st.data())
def test_a_check_string(read, data):
    rule = data.draw(st.sampled_from(list(RULES)))
    keys = st.sampled_from([*RULES[rule].model_fields, "rule", ""])
    pairs = data.draw(
        st.dictionaries(keys, text_of("=", ",", ";", "true", "compat", "1e308", most=2), max_size=3)
    )
    with or_refused():
        check = read(f"{rule}:{','.join(map('='.join, pairs.items()))}")
        report = ulpwatch.compare(np.float32([1, 2]), np.float32([1, 3]), checks=[check])
        assert report.to_dict()["checks"][0]["rule"] == rule


@given(
    text_of(
        "K", "eps", "mode", ":", "int64", "float64", "uint32", "*", "**", "//", "(", ")", ".", "0x", most=4
    )
)
def test_an_argument(text):
    with or_refused():
        ((kind, value),) = bind_arguments([text], {}, {"K": 2**31, "eps": 0.5, "mode": "fast"})
        assert kind.startswith("float") or np.array(value, kind) == value


@given(st.lists(st.integers(-1, 13).map(str) | st.sampled_from(ODD_WORDS), min_size=2, max_size=6))
def test_a_plane_of_the_explorer(numbers):
    with or_refused():
        plane = Plane.parse(",".join(numbers), 12)
        assert 0 <= plane.first + (plane.rows - 1) * plane.row_step < 12


@given(
    st.sampled_from(list(DTYPES)),
    st.lists(st.sampled_from([0, 1, 2, 4, -1, 2**20, 2**62, 2**64]), max_size=3),
    st.binary(max_size=8).map(zlib.compress).map(base64.b64encode).map(bytes.decode) | text_of("eJ", "="),
)
def test_packed_evidence(dtype, shape, data):
    with or_refused():
        tensor = Packed.parse({"dtype": dtype, "shape": shape, "data": data}).unpack()
        assert (list(tensor.shape), tensor.tobytes()) == (shape, zlib.decompress(base64.b64decode(data)))


NPY_HEADER = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }"


@given(
    edited(NPY_HEADER, "(", "[", ",", "'", "None", "0x" + "f" * 5000, "-" * 3000, "V", "O", "M8", "i4,", "U")
)
def test_a_npy_header(file, header):
    content = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(24)
    with or_refused():
        assert ulpwatch.load(file("x.npy", content)).nbytes == 24


@given(
    text_of(",", ";", "\t", "\n", "\r", '"', "#", "2.5", "e", "e-", "inf", "9007199254740993", "x", most=12),
    st.sampled_from([None, "float32", "bfloat16", "float8_e4m3fn", "int64", "uint8", "bool"]),
)
def test_a_text_dump(file, text, dtype):
    with or_refused():
        tensor = ulpwatch.load(file("x.csv", text.encode(errors="surrogatepass")), dtype=dtype)
        assert tensor.dtype.name == (dtype or "float64")


ROWS = case(), case("MUL", message="test failed", log="[MUL] ERR = 0.25 > 0.0005 ")
SAVED = json.dumps({"project": "p", "commit": "c", "cases": [{"name": "x", "status": "passed"}]})


@pytest.mark.parametrize("text", [as_csv(*ROWS), as_sql(*ROWS), SAVED], ids=["csv", "sql", "json"])
@given(data=st.data())
def test_imported_results(file, text, data):
    content = data.draw(edited(text, '"', "'", ",", "\n", "\r", "');", "', '", "[" * 2000, "INSERT INTO"))
    with or_refused():
        runs = read_runs(file("results", content), {"branch": "main"}, lambda *_: {})
        assert {run["branch"] for run in runs} == {"main"}


SUITE = """[[cases]]
name = "x"
op = "sum"
dims = { N = [1, 2] }
params = { axis = 0 }
inputs.x = { values = [1, 2] }
actual = { file = "one.txt", dtype = "float32", shape = [] }
"""


@given(edited(SUITE, "[", "]", "{", '"', "=", "\n", "[" * 2000, "a." * 2000, "2020-01-01", "0x" + "f" * 5000))
def test_a_suite(file, content):
    file("one.txt", b"3\n")
    with or_refused():
        suite = read_suite(file("suite.toml", content))
        assert plan_run(suite.cases, suite.describe)


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        yield from places(item, (*path, key)) if isinstance(item, dict | list) else ()


CASES = {
    "sweep": add_case(
        dims={"M": [1, 2], "N": 3},
        dtype=["float32"],
        edge_shapes={"M": 2},
        hard_values=["tiny"],
        params={},
        output={"row_pad": 1},
        checks=[{"rule": "ulp", "max": 1}],
        precision={"accumulate": "float32"},
        seed=1,
    ),
    "command": {
        "name": "x",
        "op": "softmax",
        "params": {"axis": [0, -1]},
        "inputs": {"x": {"values": [1, 2], "shape": [1, 2], "strides": [2, 1], "dtype": "float16"}},
        "kernel": {"backend": "command", "command": ["run", "{x}", "--to={out}"], "format": "raw"},
    },
    "launch": add_case(
        kernel={**add_case()["kernel"], "backend": "cuda", "grid": ["(M + 1) // 2"], "block": 2}
    ),
    "graph": {
        "name": "x",
        "inputs": {"a": {"shape": [2], "init": "uniform", "scale": 2}},
        "nodes": [
            {"name": "y", "op": "exp", "inputs": {"x": "a"}, "kernel": {"backend": "python", "source": "x"}}
        ],
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_case_with_any_one_value_spoilt(name):
    def planned(case):
        return plan_run(RunIn.parse({"project": "p", "cases": [case]}).cases, lambda _: None)

    assert planned(CASES[name])
    for *path, last in places(CASES[name]):
        for odd in ODD_VALUES:
            holder = spoilt = copy.deepcopy(CASES[name])
            for key in path:
                holder = holder[key]
            holder[last] = odd
            with or_refused():
                assert planned(spoilt)


CI_VARIABLES = {
    "GITHUB_ACTIONS": "GITHUB_REF GITHUB_SHA GITHUB_SERVER_URL GITHUB_REPOSITORY GITHUB_RUN_ID",
    "GITLAB_CI": "CI_COMMIT_SHA CI_COMMIT_BRANCH CI_MERGE_REQUEST_IID CI_DEFAULT_BRANCH CI_JOB_URL",
    "BUILDKITE": "BUILDKITE_COMMIT BUILDKITE_BRANCH BUILDKITE_PULL_REQUEST BUILDKITE_BUILD_URL",
    "JENKINS_URL": "GIT_COMMIT GIT_BRANCH CHANGE_ID CHANGE_TARGET BUILD_URL BRANCH_IS_PRIMARY",
}
CI_WORDS = [
    "refs/heads/",
    "refs/pull/",
    "7/",
    "abc123",
    "https://",
    "origin/",
    " ",
    "\n",
    "\udc80",
    "x" * 2000,
]


@pytest.mark.parametrize("service", CI_VARIABLES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_ci_variables_give_labels_that_the_server_takes(file, service, data):
    values = st.lists(st.sampled_from(CI_WORDS), max_size=3).map("".join)
    variables = {name: data.draw(values) for name in CI_VARIABLES[service].split()}
    event = json.dumps({"number": 7, "repository": {"default_branch": data.draw(values)}})
    path = file("event.json", data.draw(st.just(event.encode()) | edited(event, "[" * 2000, '"')))
    with mock.patch.dict(os.environ, {service: "true", "GITHUB_EVENT_PATH": str(path), **variables}):
        labels = detect(path.parent)
    assert RunIn.parse({"project": "p", "cases": [], **labels}).commit == labels.get("commit")
