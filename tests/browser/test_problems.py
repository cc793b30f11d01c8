"""Which failures a run's page shows as one problem, and what it says that they share."""

import json
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.browser.test_run import SCALED, TAIL, names, point
from tests.kernels import add_case
from tests.pages import assert_usable
from tests.server import ROOT
from ulpwatch_server.runs.results_table import Entry
from ulpwatch_server.runs.sweeps import Sweep

GEMM = {
    "name": "gemm",
    "op": "matmul",
    "dims": {"M": [1, 17]},
    "edge_shapes": {"N": 16, "K": 16},
    "inputs": {"a": {"shape": ["M", "K"]}, "b": {"shape": ["K", "N"]}},
    "kernel": {
        "backend": "c",
        "source": (ROOT / "examples/kernels/gemm.c").read_text(),
        "entry": "gemm",
        "args": ["a", "b", "out", "M", "N", "K", "out.stride0"],
        "flags": ["-DBUG_TAIL_TILE"],
    },
}
TRUTH = "gemm 50 of 72: K not a multiple of 16; N not a multiple of 16; at every M"


def problems(server, run):
    """The names in each, in order."""
    server.results(run)
    address = f"{server.url}/runs/{run}"
    keys = re.findall(r'id="problem-(\w+)"', server.api.get(address).text)
    pages = (server.api.get(address, params={"problem": key}).text for key in keys)
    return sorted(
        sorted(re.findall(r'<a href="/results/\d+">([^<]*)</a>', x.partition('id="results"')[2]))
        for x in pages
    )


def test_one_bug_is_one_problem_and_its_shapes_outlast_filters_and_reruns(server, page):
    runs = [server.submit(GEMM, project="problems-gemm")]
    for which in ("not_passed", "all"):
        server.results(runs[-1])
        runs.append(server.api.post(f"/runs/{runs[-1]}/rerun", json={"cases": which}).json()["id"])
    server.results(runs[-1])
    for run, query in product(runs, ("q=K=17&cause=tail", "")):
        page.goto(f"{server.url}/runs/{run}?{query}")
        expect(page.locator(".problem")).to_have_count(1)
        expect(page.locator(".problem li").first).to_have_text(TRUTH)
    expect(page.locator("#sweeps")).to_contain_text("22 passed in an earlier run")
    expect(page.locator(".grid td:not(.usage-failed)")).to_have_count(11)
    expect(page.locator(".causes a")).to_have_text(["tail", "zeros", "missing term"])
    assert_usable(page)
    page.get_by_role("link", name="zeros", exact=True).click()
    page.wait_for_url("**cause=zeros*")
    assert len(names(page)) == 18


def test_kernels_stay_apart_whatever_they_share_and_one_kernel_stays_together(server):
    stray, sizes = "out[M * ld] = 1;", {"M": 2, "N": [1, 2]}
    cases = [
        add_case("stray", after=stray),
        add_case("stray-again", after=stray),
        add_case("other", after=f"{stray} (void)0;"),
        add_case("both", after="if (N == 1) abort(); out[0] = 9;", dims=sizes),
        add_case("crash", after="abort();"),
        *(add_case(f"typo{n}", after="oops;", flags=[f"-DUNUSED={n}"]) for n in (1, 2)),
    ]
    assert problems(server, server.submit(*cases, project="problems-kernels")) == [
        ["both[N=1]", "both[N=2]"],
        ["crash"],
        ["other"],
        ["stray", "stray-again"],
        ["typo1", "typo2"],
    ]


def test_a_clients_kernels_are_told_by_their_names_and_ops(server):
    groups = [
        ["ADD(type=f16,ne=[1,2])", "ADD(type=f32,ne=[3,4]) #2"],
        ["MUL(type=f32,ne=[1,2])"],
        ["k1"],
        ["k2"],
        ["t.py::test_gemm[17x33-bf16-True]", "t.py::test_gemm[1x1-torch.float32-False] #2"],
        ["t.py::test_loop", "t.py::test_loop #2"],
        ["t.py::test_op[gelu-shape0]", "t.py::test_op[gelu-shape1]"],
        ["t.py::test_op[gelu_v2-shape0]"],
        ["t.py::test_op[silu-shape0]"],
    ]
    library = {"digests": {"kernel": "libkernels.so 1.2"}}
    cases = [{"name": x, "report": (TAIL, SCALED)[n], **library} for own in groups for n, x in enumerate(own)]
    more = {
        "t.py::test_sum[1]": {"op": "sum", "report": TAIL},
        "t.py::test_sum[2]": {"status": "error"},
        "t.py::test_two": {"op": "exp", "report": TAIL},
        "t.py::test_two #2": {"op": "log", "report": TAIL},
        **{
            f"{x}-{n}": {"op": "exp", "dims": {"N": n}, "report": TAIL}
            for x in ("wmma", "xdl")
            for n in (1, 2)
        },
    }
    run = server.submit(*cases, *({"name": x, **case} for x, case in more.items()), project="problems-client")
    rest = [list(more)[start:end] for start, end in ((0, 2), (2, 3), (3, 4), (4, 6), (6, 8))]
    assert problems(server, run) == sorted(groups + rest)


def test_a_client_that_posts_only_failures_makes_no_claim_on_every_size(server):
    run = server.submit(*(point("k", TAIL, N=n) for n in (1, 2, 3)), project="problems-client")
    text = server.api.get(f"{server.url}/runs/{run}").text
    assert ("3 of 3" in text, "at every" in text) == (True, False)


def phrases(statuses):
    """`statuses` is by M and N."""
    entries = [
        Entry(
            0,
            "k",
            "k",
            None,
            "float32",
            "c",
            status,
            *[None] * 5,
            "worker",
            None,
            json.dumps({"M": m, "N": n}),
            "{}",
        )
        for (m, n), status in statuses.items()
    ]
    return Sweep("k", entries).shared_by([entry for entry in entries if entry.broken])


@pytest.mark.parametrize(
    ("fails", "said"),
    [
        (lambda m, n: True, ["at every M, N"]),
        (lambda m, n: m == n, []),
        (lambda m, n: m == n > 1, ["only where M = 2, 3 and N = 2, 3"]),
        (lambda m, n: m == 1 or n == 3, ["M = 1 or N = 3"]),
    ],
)
def test_failures_that_fill_no_box_are_not_said_to(fails, said):
    sizes = product((1, 2, 3), repeat=2)
    assert phrases({(m, n): "failed" if fails(m, n) else "passed" for m, n in sizes}) == said


@given(st.lists(st.sampled_from(["failed", "failed", "passed", "cancelled"]), min_size=5, max_size=5))
def test_at_every_holds_of_every_point(drawn):
    statuses = dict(zip(product((1, 2, 3), (1, 2)), ["failed", *drawn], strict=True))
    claim = "".join(phrase for phrase in phrases(statuses) if phrase.startswith("at every"))
    for (m, n), status in statuses.items():
        if status == "failed":
            line = product((1, 2, 3) if "M" in claim else (m,), (1, 2) if "N" in claim else (n,))
            assert {statuses[each] for each in line} == {"failed"}
