"""Past a limit comes a clear refusal, by every way in, before the memory is spent."""

import html
import io
import json
import struct
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.kernels import add_case, python_case
from tests.server import npy, wait_for
from tests.unit.tensors.samples import npz
from ulpwatch.cases.run_plan import plan_run
from ulpwatch.cases.schema import Case
from ulpwatch.cases.suite import read_suite
from ulpwatch.errors import InputError
from ulpwatch_server.runs import api as run_api

MIB = 2**20
SMALL = npy(np.zeros(2))


@contextmanager
def spending_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def npy_claiming(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape},)}}".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(4)


def safetensors_claiming(shape, padding=0):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}}) + " " * padding
    return struct.pack("<Q", len(header)) + header.encode() + bytes(4)


def npz_claiming(size):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", SMALL)
        archive.infolist()[0].file_size = size
    return buffer.getvalue()


def npz_with_directory(size):
    content = npz(x=np.zeros(2))
    return content[:-10] + struct.pack("<I", size) + content[-6:]


FILES = {
    "npy size": (lambda: npy_claiming(2**40), "truncated"),
    "npy digits": (lambda: npy_claiming("0x" + "f" * 9000), "too large"),
    "npy rank": (lambda: npy_claiming(",".join("1" * 17)), "at most 16 dimensions"),
    "safetensors size": (lambda: safetensors_claiming([2**40]), "truncated or damaged"),
    "safetensors rank": (lambda: safetensors_claiming([1] * 17), "at most 16 dimensions"),
    "safetensors header": (lambda: safetensors_claiming([1], 16 * MIB), "limit of 16,777,216 bytes"),
    "npz inflating": (lambda: npz_claiming(2**40), "past the limit of 4,294,967,296"),
    "npz directory": (lambda: npz_with_directory(2**31), "limit of 16,777,216 bytes"),
    "text lines": (lambda: b"1\n" * 5_000_001, "limited to 5,000,000 lines"),
    "text cells": (lambda: b"1" + b"," * 20_000_001, "limited to 20,000,000 values"),
}


@pytest.mark.parametrize(("make", "text"), FILES.values(), ids=FILES)
def test_a_file_is_refused_by_every_way_in(idle_api, tmp_path, make, text):
    content = make()
    response = idle_api.post("/tensors?project=refused", content=content)
    assert (response.status_code, text in response.json()["detail"]) == (422, True), response.text
    assert idle_api.get("/projects/refused").status_code == 404

    own, site = {"Sec-Fetch-Site": "same-origin"}, str(idle_api.base_url).removesuffix("/api/v1/")
    idle_api.post(f"{site}/signin", data={"token": idle_api.app.state.admin_token}, headers=own)
    page = idle_api.post(f"{site}/compare", files={"actual": content, "expected": content}, headers=own)
    assert (page.status_code, text in html.unescape(page.text)) == (422, True)

    (tmp_path / "x").write_bytes(content)
    (tmp_path / "s.toml").write_text('[[cases]]\nname = "x"\nactual.file = "x"\nexpected.values = 1')
    with spending_under(16 * MIB), pytest.raises(InputError, match=text):
        read_suite(tmp_path / "s.toml")


def test_a_suite_does_not_read_a_huge_kernel_file(tmp_path):
    with (tmp_path / "k.c").open("wb") as sparse:
        sparse.truncate(2**28 + 1)
    (tmp_path / "s.toml").write_text('[[cases]]\nkernel.file = "k.c"')
    with spending_under(MIB), pytest.raises(InputError, match="past the limit of 268,435,456 bytes"):
        read_suite(tmp_path / "s.toml")


def nested(depth):
    return "[" * depth + "1" + "]" * depth


def with_input(**keys):
    return add_case(inputs={"a": keys, "b": {"shape": ["M", "N"]}})


def with_reference(**keys):
    case = python_case("", output={"shape": [1]}, **keys)
    return {**{key: case[key] for key in case if key != "op"}, "reference": case["kernel"]}


def graph(nodes, **dims):
    node = {"op": "exp", "inputs": {"x": "a"}, "kernel": {"backend": "python", "source": ""}}
    listed = [{"name": f"n{number}", **node} for number in range(nodes)]
    return {"name": "graph", "dims": dims, "inputs": {"a": {"shape": ["M", "N"]}}, "nodes": listed}


THOUSAND = list(range(1, 1001))
MANY_POINTS = {"dims": {"M": THOUSAND, "N": THOUSAND[:20]}}
# "@" stands for the text after the case, which Python would not write.
CASES = {
    "deep values": (with_input(values="@"), nested(40), "nested at most 32 deep"),
    "deep params": (add_case(params={"p": "@"}), nested(40), "nested at most 32 deep"),
    "deep report": ({"name": "x", "report": {"warnings": "@"}}, nested(40), "nested at most 32 deep"),
    "past the parser": (add_case(params={"p": "@"}), nested(100_000), "nested at most 32 deep"),
    "rank of values": (with_input(values="@"), nested(17), "at most 16 dimensions"),
    "rank": (with_input(shape=[1] * 17), "", "at most 16 items"),
    "elements": (add_case(dims={"M": 2**20, "N": 2**20}), "", "the limit is 268,435,456"),
    "strides": (with_input(shape=["M", "N"], strides=[2**60, 1]), "", "the limit is 268,435,456"),
    "row_pad": (add_case(output={"row_pad": 2**60}), "", "the limit is 268,435,456"),
    "integer": (add_case(output={"row_pad": "@"}), "9" * 4000, "row_pad: an integer has at most 128 bits"),
    "digits": (add_case(seed="@"), "9" * 5000, "an integer has at most 128 bits"),
    "power": (with_input(shape=["9**9**9"]), "", "is not allowed here"),
    "expression": (with_input(shape=["1+" * 100 + "1"]), "", "at most 200 characters"),
    "sweep": (add_case(dims={"M": THOUSAND, "N": THOUSAND}), "", "1,000,000 results; the limit is 20,000"),
    "vast sweep": (add_case(dims={f"d{n}": [1, 2] for n in THOUSAND}), "", "over 10^18 results"),
    "edge shapes": (
        add_case(dims={"M": THOUSAND}, edge_shapes={"N": [2**n for n in range(16)]}),
        "",
        "results; the limit is 20,000",
    ),
    "swept groups": (
        add_case(dims={"M": THOUSAND, "N": THOUSAND[:20]}, group=[{}] * 64),
        "",
        "3,840,000 tensors; the limit is 1,000,000",
    ),
    "swept params": (
        with_reference(params={"p": "x" * MIB, "q": THOUSAND}),
        "",
        "characters when written out; the limit is 67,108,864",
    ),
    "swept graph": (graph(64, M=THOUSAND, N=THOUSAND[:15]), "", "960,000 outputs and nodes; the limit is"),
    "swept outputs": (
        {**with_reference(**MANY_POINTS), "output": {}, "outputs": {f"o{n}": {} for n in range(6)}},
        "",
        "120,000 outputs and nodes",
    ),
    "dims of each node": (
        graph(64, M=THOUSAND, N=1, **{f"d{n}": 1 for n in THOUSAND}),
        "",
        "characters when written out",
    ),
    "checks of each problem": (
        add_case(dims={"M": THOUSAND, "N": 1}, group=[{}] * 64, checks=[{"rule": "ulp", "max": 10**24}] * 32),
        "",
        "characters when written out",
    ),
    "swept flags": (add_case(flags=["-O2"] * 1000, **MANY_POINTS), "", "characters when written out"),
    "swept reference": (
        {**with_reference(**MANY_POINTS), "reference": {"backend": "python", "source": "#" * MIB}},
        "",
        "characters when written out",
    ),
    "literals in each dtype": (
        {**with_input(values=[[0] * 1000] * 100), "dtype": ["float32", "float64"] * 21},
        "",
        "4,200,000 literal values",
    ),
    "keys": (add_case(params={f"p{n}": 1 for n in range(1025)}), "", "params: an object has at most 1,024"),
    "items": (add_case(checks="@"), f"[{'1,' * 100_000}1]", "checks: a list has at most 100,000"),
    "nul": (add_case(params={"p": "\0"}), "", "params.p: text cannot hold a NUL"),
}


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={as_toml(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@pytest.mark.parametrize(("case", "raw", "text"), CASES.values(), ids=CASES)
def test_a_case_is_refused_by_the_api_and_in_a_suite(idle_api, tmp_path, case, raw, text):
    body = json.dumps({"project": "refused", "cases": [case]}).replace('"@"', raw)
    with spending_under(32 * MIB):
        response = idle_api.post("/runs", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, text in response.json()["detail"]) == (422, True), response.text

    def plan():
        suite = read_suite(tmp_path / "s.toml")
        plan_run(suite.cases, suite.describe)

    (tmp_path / "s.toml").write_text(f"cases = [{as_toml(case)}]".replace('"@"', raw))
    with pytest.raises(InputError) as refusal:
        plan()
    assert text in str(refusal.value)


def post_cases(api, cases, encoding="utf-8"):
    body = f'{{"project": "large", "cases": [{cases}]}}'.encode(encoding)
    return api.post("/runs", content=body, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(
    ("item", "count", "encoding", "text"),
    [
        ("[],", 2**20, "utf-8", "lists and objects; the limit is 1,048,576"),
        ("{},", 2**20, "utf-16", "lists and objects; the limit is 1,048,576"),
        ("0,", 2**22, "utf-8", "values; the limit is 4,194,304"),
    ],
)
def test_json_is_counted_before_it_is_parsed(idle_api, item, count, encoding, text):
    with spending_under(64 * MIB):
        response = post_cases(idle_api, r'"\"", "\\", ' + item * count + "0", encoding)
    assert (response.status_code, text in response.json()["detail"]) == (413, True)


def test_brackets_in_text_are_not_counted(idle_api):
    cases = [json.dumps(python_case('# \\"' + "[{," * 300_000, name)) for name in "ab"]
    assert post_cases(idle_api, ",".join(cases)).status_code == 202


def test_parsing_stops_at_the_case_that_passes_a_limit(idle_api):
    swept = add_case("swept", dims={"M": THOUSAND, "N": THOUSAND[:19]})
    grouped = [add_case(f"g{number}", group=[{}] * 64, dims={"M": THOUSAND, "N": 1}) for number in THOUSAND]
    cases = json.dumps([swept, *grouped])[1:-1]
    with spending_under(64 * MIB):
        response = post_cases(idle_api, cases)
    assert (response.status_code, response.json()["field"]) == (422, "cases[2]")


def test_planning_keeps_little_of_each_point():
    case = Case.parse(graph(64, M=THOUSAND[:20], N=1))
    plan_run([Case.parse(graph(1, M=1, N=1))], {}.get)
    with spending_under(MIB):
        assert len(plan_run([case], {}.get)) == 20


def test_large_runs_take_turns_and_a_small_one_passes_them(idle_api, monkeypatch):
    entered, release, submit = [], threading.Event(), run_api.submit_run

    def held(service, request, *rest):
        entered.append(request.cases[0].name)
        if request.cases[0].name == "large":
            release.wait(60)
        return submit(service, request, *rest)

    monkeypatch.setattr(run_api, "submit_run", held)
    large = json.dumps(add_case("large", dims={"M": THOUSAND[:501], "N": [1, 2]}))
    with ThreadPoolExecutor(2) as threads:
        posts = [threads.submit(post_cases, idle_api, large) for _ in range(2)]
        wait_for(lambda: idle_api.app.state.large_runs.planning.statistics().tasks_waiting, "a run to wait")
        assert post_cases(idle_api, json.dumps(add_case("small"))).status_code == 202
        seen = sorted(entered)
        release.set()
    assert (seen, [post.result().status_code for post in posts]) == (["large", "small"], [202, 202])


def test_a_literal_tensor_may_be_long_and_of_full_rank(idle_api):
    values = np.zeros((1,) * 15 + (100_001,)).tolist()
    case = {
        "name": "x",
        "op": "exp",
        "group": [{"inputs": {"x": {"values": values}}, "actual": {"values": values}}],
    }
    assert idle_api.post("/runs", json={"project": "long", "cases": [case]}).status_code == 202


@pytest.mark.parametrize("path", ["/runs", "/tensors?project=refused&dtype=uint8&shape=2"])
def test_an_encoded_body_is_never_taken_for_its_content(idle_api, path):
    response = idle_api.post(path, content=b"{}", headers={"Content-Encoding": "gzip"})
    assert (response.status_code, response.headers["Accept-Encoding"]) == (415, "identity")


def test_a_body_that_is_not_utf8_says_so(idle_api):
    response = idle_api.post(
        "/runs", content=b'{"project": "\xff"}', headers={"Content-Type": "application/json"}
    )
    assert (response.status_code, response.json()["detail"]) == (422, "the body is not UTF-8 text")
