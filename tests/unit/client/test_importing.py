import json

import pytest

from tests.unit.client.test_ggml_output import as_csv, as_sql, case
from ulpwatch.client.importing import read_runs
from ulpwatch.errors import InputError

SAVED = {
    "project": "saved",
    "commit": "a1",
    "ancestors": ["a0"],
    "cases": [{"name": "x", "status": "passed"}],
}


def read(folder, text, **given):
    (folder / "results").write_text(text, newline="")
    return read_runs(folder / "results", given, lambda commit, branch: {})


def test_other_labels_make_another_run_without_the_old_ancestry(tmp_path):
    text = json.dumps({**SAVED, "idempotency_key": "k"})
    assert read(tmp_path, "\ufeff\r\n" + text, commit="a1") == [json.loads(text)]
    (moved,) = read(tmp_path, text, commit="b1")
    assert (moved["commit"], "ancestors" in moved, moved["idempotency_key"] == "k") == ("b1", False, False)


def test_a_device_with_too_many_results_gets_several_runs(tmp_path):
    runs = read(tmp_path, as_csv(*(case(params=f"n={n}") for n in range(20_001))), commit="c")
    assert [(len(run["cases"]), run["commit"]) for run in runs] == [(1, "c"), (20_000, "c")]


def test_the_same_output_has_the_same_key_and_a_later_one_another(tmp_path):
    text = as_sql(case())
    versions = text, text.replace("\n", "\r\n"), text.replace("T10:", "T11:")
    keys = [read(tmp_path, version)[0]["idempotency_key"] for version in versions]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"cases": [', "not valid JSON.*line 1"),
        ('{"passed": true}', "expected a saved run"),
        ('{"cases": [], "idempotency_key": "a\\nb"}', "one line of ASCII"),
        ("", "no row of results"),
        (as_csv(case(), case(device="Metal")), "--device: one label cannot stand for CUDA0 and Metal"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, complaint):
    with pytest.raises(InputError, match=f"results: .*{complaint}"):
        read(tmp_path, text, device="gpu")


def test_a_dirty_commit_is_an_experiment(tmp_path):
    text = as_sql(case()).replace("3dbca8f4f", "3dbca8f4f-dirty")
    (tmp_path / "results").write_text(text)
    (run,) = read_runs(tmp_path / "results", {}, lambda commit, _: {"commit": f"{commit}0", "branch": "main"})
    assert (run.keys() & {"commit", "branch"}, run["builds_on"]) == (set(), "3dbca8f4f0")
    (run,) = read_runs(tmp_path / "results", {"commit": "abc"}, lambda commit, _: {"commit": commit})
    assert run["commit"] == "abc"
