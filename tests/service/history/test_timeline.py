import pytest

from tests.service.history.projects import erred, failed, only, passed


@pytest.mark.parametrize(
    ("results", "blame"),
    [
        ([failed(), passed()], (None, None, [])),
        ([failed(), failed()], ("c1", None, [])),
        ([failed(), passed(), None, failed(), failed()], ("c4", "c2", ["c3"])),
        ([passed(), erred("compile"), only("unsupported"), failed()], ("c2", "c1", [])),
        ([passed(), only("cancelled"), only("unsupported"), failed()], ("c4", "c1", ["c3", "c2"])),
        ([passed(), failed(), erred("infrastructure"), only("queued")], ("c2", "c1", [])),
        ([passed(), erred("crash"), erred("crash")], ("c2", "c1", [])),
        ([passed(), erred("infrastructure")], (None, None, [])),
    ],
)
def test_the_present_failure_is_bracketed_whatever_the_page(watched, results, blame):
    watched.chain(*results)
    assert watched.blame(limit=1) == blame


@pytest.mark.parametrize(
    ("first", "second", "status", "flaky"),
    [
        (passed(), passed(), "passed", False),
        (passed(), passed(2e-6), "passed", True),
        (passed(), passed(2e-6, inputs="other"), "passed", False),
        (passed(inputs=None), passed(2e-6, inputs=None), "passed", False),
        (failed(), passed(), "failed", True),
        (failed(output="same"), passed(output="same", checks="loose"), "failed", False),
        (erred("crash"), passed(), "error", True),
        (erred("infrastructure"), passed(), "passed", False),
        (only("cancelled"), passed(), "passed", False),
        (only("unsupported"), passed(), "passed", False),
        (passed(), only("unsupported"), "unsupported", False),
        (failed(), only("unchecked"), "failed", False),
    ],
)
def test_reruns_add_to_their_commit(watched, first, second, status, flaky):
    runs = [watched.run("a", first), watched.run("a", second)]
    (item,) = watched.history()["items"]
    assert (item["status"], item["flaky"]) == (status, flaky)
    assert [result["run_id"] for result in item["results"]] == runs


def test_pages_say_no_verdict_in_words(watched):
    first, second = watched.chain(passed(), only("unchecked") | {"error_kind": "no_verdict"})
    project = f"/projects/{watched.name}"
    for words in (
        watched.words(f"{project}/history", case="k"),
        watched.words(project),
        watched.words(f"/runs/{second}/compare", **{"with": first}),
    ):
        assert "no verdict" in words
        assert "no_verdict" not in words


def test_pages_add_up_to_the_whole(watched):
    watched.chain(passed(), passed(), passed(4e-6), failed(), passed(checks="loose"))
    whole, items, query = watched.history()["items"], [], {}
    while not items or query["cursor"]:
        page = watched.history(limit=1, **query)
        items, query = items + page["items"], {"cursor": page["next"]}
    assert items == whole
    assert [item["stats"]["max_abs"] for item in whole] == [1e-6, 0.5, 4e-6, 1e-6, 1e-6]
    assert [item["changed"] for item in whole] == [["checks", "output"], ["output"], ["output"], [], []]


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({"case": "sofmtax_f16"}, 404, "Did you mean 'softmax_f16'?"),
        ({"case": "Softmax"}, 404, "Did you mean 'softmax_f16'?"),
        ({"case": "softmax_f16"}, 422, "cpu, gpu"),
        ({"case": "softmax_f16", "device": "npu"}, 404, "cpu, gpu"),
        ({"case": "softmax_f16", "device": "cpu", "cursor": 2**62}, 422, "cursor"),
        ({"case": "a\0"}, 422, "NUL"),
        ({}, 422, "case"),
    ],
)
def test_a_wrong_question_is_told_why(watched, query, status, words):
    for device in ("cpu", "gpu"):
        watched.run("a", device=device, softmax_f16=passed())
    response = watched.api.get(f"/projects/{watched.name}/history", params=query)
    assert response.status_code == status
    assert words in response.json()["detail"]


def test_series_are_searched_as_plain_text(watched):
    watched.run("a", device="cpu", rms_norm=passed(), rmsXnorm=passed())
    watched.run("a", device="gpu", rms_norm=passed())
    found = watched.get(f"/projects/{watched.name}/series", search="S_N", device="cpu")
    assert found == {"items": [{"name": "rms_norm", "device": "cpu"}], "next": None}
    assert watched.name in [project["name"] for project in watched.get("/projects", limit=500)["items"]]
