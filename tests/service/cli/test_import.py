import json

from tests.server import ulpwatch
from tests.service.client.repositories import commit
from tests.unit.client.test_ggml_output import as_sql, case
from tests.unit.client.test_importing import (
    SAVED,
)


def imported(server, folder, text, *arguments):
    (folder / "results").write_text(text)
    options = "--server", server.url, "--data", server.data, "--json"
    done = ulpwatch("import", "results", *options, *arguments, cwd=folder)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_a_saved_run_twice_is_one_run(server, tmp_path):
    first, second = (imported(server, tmp_path, json.dumps(SAVED)) for _ in range(2))
    assert (first[0], first[1]["id"]) == (0, second[1]["id"])


def test_ggml_s_output_gives_a_run_for_each_device_with_the_checkout_s_ancestry(server, tmp_path):
    parent, head = (commit(tmp_path, {"kernel.c": text}) for text in "ab")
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
