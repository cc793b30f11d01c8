import json
import subprocess

import pytest

from tests.server import ulpwatch
from tests.service.client.test_ggml_results import as_csv, as_sql, case
from ulpwatch.client.importing import read_runs
from ulpwatch.errors import InputError

SAVED = {
    "project": "saved",
    "commit": "a1",
    "ancestors": ["a0"],
    "cases": [{"name": "x", "status": "passed"}],
}


def imported(server, folder, text, *arguments):
    (folder / "results").write_text(text)
    options = "--server", server.url, "--data", server.data, "--json"
    done = ulpwatch("import", "results", *options, *arguments, cwd=folder)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def read(folder, text, **given):
    (folder / "results").write_text(text, newline="")
    return read_runs(folder / "results", given, lambda commit, branch: {})


def test_a_saved_run_twice_is_one_run(server, tmp_path):
    first, second = (imported(server, tmp_path, json.dumps(SAVED)) for _ in range(2))
    assert (first[0], first[1]["id"]) == (0, second[1]["id"])


def test_other_labels_make_another_run_without_the_old_ancestry(tmp_path):
    text = json.dumps({**SAVED, "idempotency_key": "k"})
    assert read(tmp_path, "\ufeff\r\n" + text, commit="a1") == [json.loads(text)]
    (moved,) = read(tmp_path, text, commit="b1")
    assert (moved["commit"], "ancestors" in moved, moved["idempotency_key"] == "k") == ("b1", False, False)


def test_ggml_s_output_gives_a_run_for_each_device_with_the_checkout_s_ancestry(server, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for step in (["init", "-q"], *(["commit", "-q", "--allow-empty", "-m", n] for n in "ab")):
        subprocess.run([*git, *step], check=True)
    head, parent = subprocess.check_output([*git, "rev-list", "HEAD"], text=True).split()
    rows = case(), case("MUL", supported=0), case(device="Vulkan0", message="test failed")
    text = as_sql(*rows).replace("3dbca8f4f", head[:9])
    code, finished = imported(server, tmp_path, text, "--junit", "junit.xml")
    assert code == 1
    assert [(x["device"], x["op"], x["status"]) for x in finished["results"]] == [
        ("CUDA0", "add", "passed"),
        ("CUDA0", "mul", "unsupported"),
        ("Vulkan0", "add", "failed"),
    ]
    assert [server.get(f"/runs/{run['id']}")["commit"] for run in finished["runs"]] == [head, head]
    assert server.sql("SELECT parent_sha FROM commits WHERE sha = ?", head) == [(parent,)]
    assert (tmp_path / "junit.xml").read_text().count("<failure") == 1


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
