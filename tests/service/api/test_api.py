import html
import io
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from ml_dtypes import bfloat16
from PIL import Image

import ulpwatch
from tests.conftest import STACKS
from tests.kernels import add_case, python_case
from tests.server import Server, npy
from tests.unit.cases.test_plan import BAD_CASES
from ulpwatch.tensors.identity import tensor_id

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


def stored(server):
    tables = ("projects", "commits", "series", "runs", "cases", "results", "tensors")
    return [server.sql(f"SELECT count(*) FROM {table}") for table in tables], sorted(
        server.data.glob("tensors/*/*")
    )


@pytest.fixture
def stores_nothing(server):
    for run in server.get("/runs", limit=500)["items"]:
        if run["status"] in ("queued", "running"):
            server.results(run["id"])
    before = stored(server)
    yield
    assert stored(server) == before


def assert_problem(response, status, text):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    assert text in response.json()["detail"]


def test_one_tensor_has_one_id_in_every_format(server):
    files = [
        (npy(VALUES), {}),
        (npy(np.asfortranarray(VALUES).astype(">f4")), {}),
        (safetensors.numpy.save({"x": VALUES}), {}),
    ]
    for content, query in [*files, (VALUES.tobytes(), {"dtype": "float32", "shape": "3,4"})]:
        response = server.api.post("/tensors", params={"project": "tests", **query}, content=content)
        assert (response.status_code, response.json()) == (
            201,
            {"id": tensor_id(VALUES), "dtype": "float32", "shape": [3, 4]},
        )


def test_a_tensor_belongs_to_the_project_that_uploaded_it(server):
    tensor = server.upload(VALUES + 100, project="owner")
    found = [
        server.api.head(f"/tensors/{tensor['tensor']}", params={"project": name})
        for name in ("owner", "demo", "nobody")
    ]
    assert [response.status_code for response in found] == [200, 404, 404]
    run = {"project": "demo", "cases": [{"name": "borrowed", "actual": tensor, "expected": tensor}]}
    assert_problem(server.api.post("/runs", json=run), 422, "has been uploaded to this project")


@pytest.mark.usefixtures("stores_nothing")
@pytest.mark.parametrize(
    ("content", "query", "text"),
    [
        (npy(VALUES)[:-3], {}, "truncated"),
        (npy(np.array([{}], object)), {}, "pickled"),
        (VALUES.tobytes(), {}, "give both dtype and shape"),
        (VALUES.tobytes(), {"dtype": "real", "shape": "12"}, "dtype: unknown dtype 'real'"),
        (VALUES.tobytes(), {"dtype": "float32", "shape": "three"}, "shape: cannot read"),
        (npy(VALUES), {"dtype": "int32"}, "the file says that it is float32"),
        (npy(VALUES), {"project": "../up"}, "project: expected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused(server, content, query, text):
    assert_problem(
        server.api.post("/tensors", params={"project": "new", **query}, content=content), 422, text
    )


@pytest.mark.usefixtures("stores_nothing")
def test_one_bad_case_refuses_the_whole_run_and_names_its_field(server):
    for case, _ in BAD_CASES:
        response = server.api.post(
            "/runs", json={"project": "new", "commit": "c", "cases": [add_case("good"), case]}
        )
        assert_problem(response, 422, "cases[1]")
        assert response.json()["field"].startswith("cases[1]")


@pytest.mark.usefixtures("stores_nothing")
@pytest.mark.parametrize(
    ("body", "text"),
    [
        ('{"project": ', "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"project": "new"}', "cases: this key is required"),
        ('{"project": "new", "cases": []}', "at least one case"),
        ('{"project": "new", "comit": "c", "cases": []}', "Did you mean 'commit'"),
        ('{"project": "new", "branch": "\\ud800", "cases": []}', "branch"),
        ('{"project": "new", "ancestors": ["c"], "cases": []}', "describe a commit"),
    ],
)
def test_a_bad_body_is_refused(server, body, text):
    assert_problem(
        server.api.post("/runs", content=body, headers={"Content-Type": "application/json"}), 422, text
    )


@pytest.mark.usefixtures("stores_nothing")
@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic abc", b"Bearer \xff"])
def test_writes_need_the_token_and_reads_do_not(server, header):
    headers = {"Authorization": header}
    for path in ("/runs", "/tensors?project=new"):
        response = server.api.post(path, json={"project": "new", "cases": [add_case()]}, headers=headers)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert server.api.get("/runs/1", headers=headers).status_code == 200


@pytest.mark.parametrize(
    "path",
    ["/runs/999999", "/runs/abc", f"/results/{10**30}", "/runs/999999/results", "/runs?project=absent"],
)
def test_what_does_not_exist_is_404(server, path):
    assert_problem(server.api.get(path), 404, "")


def test_uploaded_tensors_get_the_librarys_report(server):
    actual = VALUES.copy()
    actual[2, 1] = np.nan
    result = server.verify(
        {"name": "two", "actual": server.upload(actual), "expected": server.upload(VALUES)}
    )
    assert (result["status"], result["device"], result["judged_by"]) == ("failed", "external", "worker")
    assert result["report"] == ulpwatch.compare(actual, VALUES).to_dict()
    window = server.get(f"/results/{result['id']}/elements", rows=1, cols=2)
    assert (window["row"], window["col"], window["actual"], window["expected"]) == (
        2,
        0,
        [[8, "NaN"]],
        [[8, 9]],
    )


def test_the_worker_computes_the_reference_for_an_uploaded_output(server):
    inputs = {"a": server.upload(VALUES), "b": server.upload(VALUES.T)}
    result = server.verify(
        {"name": "product", "op": "matmul", "inputs": inputs, "actual": server.upload(VALUES @ VALUES.T)}
    )
    assert (
        result["report"]
        == ulpwatch.verify("matmul", {"a": VALUES, "b": VALUES.T}, VALUES @ VALUES.T).to_dict()
    )


def test_broken_kernels_end_only_their_own_cases(server):
    broken = {
        "compile": {"after": "oops"},
        "crash": {"after": "abort();"},
        "timeout": {"after": "for (;;) {}", "timeout_s": 0.5},
    }
    run = server.submit(*(add_case(kind, **changes) for kind, changes in broken.items()), add_case("fine"))
    results = server.results(run)
    assert {name: result["error"] and result["error"]["kind"] for name, result in results.items()} == {
        **{kind: kind for kind in broken},
        "fine": None,
    }
    assert (server.get(f"/runs/{run}")["status"], results["fine"]["status"]) == ("error", "passed")


def test_a_failures_tensors_are_kept_and_its_inputs_regenerated(server, tmp_path):
    result = server.verify(python_case("def kernel(a, b): return a - b", dtype="bfloat16"))
    tensors = {}
    for name in ("a", "b", "actual", "expected"):
        (tmp_path / name).write_bytes(server.api.get(f"/results/{result['id']}/tensors/{name}").content)
        tensors[name] = ulpwatch.load(tmp_path / name)
    assert tensors["a"].dtype == bfloat16
    assert (
        tensor_id(tensors["a"] - tensors["b"]) == tensor_id(tensors["actual"]) == result["digests"]["output"]
    )
    np.testing.assert_array_equal(
        tensors["expected"], tensors["a"].astype(float) + tensors["b"].astype(float)
    )
    assert server.sql("SELECT * FROM tensors WHERE id = ?", tensor_id(tensors["a"])) == []


def test_limits_on_uploads_and_kept_tensors(tmp_path):
    limits = {
        "ULPWATCH_MAX_UPLOAD_BYTES": "200",
        "ULPWATCH_KEEP_TENSOR_BYTES": "500",
        "ULPWATCH_ADMIN_TOKEN": "chosen",
    }
    with Server(
        tmp_path, "--backend", "c", env={**limits, "ULPWATCH_STORAGE_URL": f"file://{tmp_path}/elsewhere"}
    ) as server:
        for content in (bytes(201), iter([bytes(150), bytes(150)])):
            assert_problem(server.api.post("/tensors?project=p", content=content), 413, "limit of 200 bytes")
        small, large = server.results(
            server.submit(add_case(after="out[0] = 9;", dims={"M": [5, 6], "N": 7}))
        ).values()
        assert server.get(f"/results/{small['id']}/elements")["actual"][0][0] == 9
        assert_problem(server.api.get(f"/results/{large['id']}/elements"), 404, "Only a summary was kept")
        assert server.api.get(f"/results/{large['id']}/heatmap.png").status_code == 200
    assert list((tmp_path / "elsewhere").glob("*/*"))
    assert not (server.data / "token").exists()


@pytest.mark.parametrize("size", [16, 64, 512])
def test_one_bad_element_shows_in_its_place_at_every_picture_size(server, size):
    expected = np.ones((1024, 1024), np.float16)
    actual = expected.copy()
    actual[770, 260] = 2
    result = server.verify(
        {"name": "speck", "actual": server.upload(actual), "expected": server.upload(expected)}
    )
    content = server.api.get(f"/results/{result['id']}/heatmap.png", params={"size": size}).content
    pixels = np.asarray(Image.open(io.BytesIO(content)))
    marked = np.argwhere((pixels != pixels[0, 0]).any(axis=-1))
    assert len(marked) == 4
    assert marked[0].tolist() == [770 * size // 2048 * 2, 260 * size // 2048 * 2]


def test_an_idempotency_key_makes_one_run_however_often_it_comes(server):
    def post(name):
        return server.api.post(
            "/runs", json={"project": "repeated", "cases": [add_case(name)]}, headers={"Idempotency-Key": "k"}
        )

    with ThreadPoolExecutor(6) as threads:
        assert len({response.json()["id"] for response in threads.map(post, ["same"] * 6)}) == 1
    assert len(server.get("/runs", project="repeated")["items"]) == 1
    assert_problem(post("other"), 409, "another body")


def test_lists_page_by_cursor(server):
    everything, names, query = server.results(server.demo_run), [], {"limit": 5}
    while (page := server.get(f"/runs/{server.demo_run}/results", **query))["next"]:
        names += [result["name"] for result in page["items"]]
        query["cursor"] = page["next"]
    assert names + [result["name"] for result in page["items"]] == list(everything)
    assert len(server.get(f"/runs/{server.demo_run}/results", status="failed")["items"]) == 7
    assert_problem(server.api.get("/runs?limit=501"), 422, "limit")


def test_runs_share_series_and_add_to_the_commit_graph(server):
    for commit, ancestors in (("c3", ["c2"]), ("c2", ["c1"])):
        server.results(
            server.submit(add_case(), project="graph", commit=commit, ancestors=ancestors, device="cpu-a")
        )
    of_project = "WHERE project_id = (SELECT id FROM projects WHERE name = 'graph')"
    assert server.sql(f"SELECT sha, parent_sha FROM commits {of_project} ORDER BY sha") == [
        ("c1", None),
        ("c2", "c1"),
        ("c3", "c2"),
    ]
    assert server.sql(f"SELECT name, device FROM series {of_project}") == [("add", "cpu-a")]
    digests = "inputs_digest, output_digest, kernel_digest, checks_digest"
    ((*same,),) = server.sql(f"SELECT DISTINCT {digests} FROM result_stats WHERE project = 'graph'")
    assert all(same)


def test_sql_has_null_for_undefined_and_infinity_for_unbounded(server):
    def pair(name, actual, expected, **rest):
        return {
            "name": name,
            "dtype": "float64",
            "actual": {"values": [actual]},
            "expected": {"values": [expected]},
            **rest,
        }

    cases = (
        pair("nan", "NaN", 1),
        pair("huge", 1e308, -1e308),
        pair("plain", 3, 2, checks=[{"rule": "allclose", "atol": 4, "rtol": 0}]),
    )
    run = server.submit(*cases, pair("rms", "NaN", 1, checks=[{"rule": "rms"}]))
    columns = "name, max_abs, nonfinite_mismatches, tolerance_used"
    server.results(run)
    assert server.sql(
        f"SELECT {columns} FROM result_stats WHERE run_id = ? ORDER BY result_id",
        run,
    ) == [
        ("nan", None, 1, math.inf),
        ("huge", math.inf, 0, math.inf),
        ("plain", 1.0, 0, 0.25),
        ("rms", None, 1, math.inf),
    ]


def test_every_openapi_example_passes(server):
    document = server.get(f"{server.url}/openapi.json")
    examples = document["paths"]["/api/v1/runs"]["post"]["requestBody"]["content"]["application/json"][
        "examples"
    ]
    assert len(examples) == 3
    for example in examples.values():
        run = server.api.post("/runs", json=example["value"]).json()
        assert {result["status"] for result in server.results(run["id"]).values()} == {"passed"}
    assert "application/problem+json" in json.dumps(
        document["paths"]["/api/v1/tensors"]["post"]["responses"]["4XX"]
    )


def test_every_kind_of_page_that_is_linked_answers(server):
    server.results(server.demo_run)
    waiting, kinds = ["/", "/projects/demo", "/metrics", "/healthz"], set()
    while waiting:
        address = waiting.pop()
        # The first of each kind stands for all: the same path but for its ids, with the same query keys.
        kind = re.sub(r"\d+|=[^&]*", "", address)
        if kind in kinds or re.match("/projects/(?!demo)|/static/", address):
            continue
        kinds.add(kind)
        response = server.api.get(server.url + address, follow_redirects=True)
        assert response.status_code == 200, address
        if response.headers["content-type"].startswith("text/html"):
            links = re.findall(r'(?:href|src)="(/[^"#]*)', response.text)
            waiting += [html.unescape(link) for link in reversed(links)]
    assert kinds >= {"/runs/", "/results/", "/projects/demo/history", "/workers", "/compare"}
