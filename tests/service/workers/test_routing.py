import signal
import subprocess

from playwright.sync_api import expect

from tests.kernels import add_case, python_case
from tests.server import ULPWATCH, Server, wait_for


def test_a_case_with_no_worker_says_what_it_waits_for_and_then_errs(tmp_path, page):
    with Server(tmp_path, "--backend", "c", env={"ULPWATCH_WORKER_WAIT_S": "12"}) as server:
        wait_for(lambda: server.get("/workers")["items"], "the worker")
        run = server.submit(add_case(), python_case("def kernel(a, b): return a + b"))
        assert server.get(f"/runs/{run}")["waiting_for"] == ["a worker with python"]
        assert server.get(f"/runs/{run}/results")["items"][1]["note"] == "Waiting for a worker with python."
        page.goto(f"{server.url}/workers")
        expect(page.locator("main")).to_contain_text("Cases are waiting for a worker with python")
        expect(page.get_by_role("row", name="c works")).to_be_visible()
        served, stranded = server.results(run).values()
        assert (served["status"], server.get(f"/runs/{run}")["status"]) == ("passed", "error")
        assert stranded["error"] == {
            "kind": "infrastructure",
            "message": "This case waited 12 s for a worker with python, and none came.",
        }


def test_a_claimed_label_runs_only_on_its_worker_even_while_that_is_away(tmp_path):
    with Server(tmp_path, "--backend", "c") as server:
        command = [ULPWATCH, "worker", "--data", server.data, "--backend", "c", "--device", "board 1"]
        board = "BOARD=1", "ULPWATCH_SANDBOX_VARIABLES=BOARD"
        on_the_board = add_case(after='if (!getenv("BOARD")) abort();', device="board 1")
        with subprocess.Popen(["env", *board, *command, "--no-sandbox"], stdout=subprocess.DEVNULL) as worker:
            try:
                wait_for(lambda: len(server.get("/workers")["items"]) == 2, "both workers")
                assert server.verify(on_the_board)["status"] == "passed"
            finally:
                worker.send_signal(signal.SIGTERM)
        run = server.submit(on_the_board)
        assert server.verify(add_case(device="unclaimed"))["status"] == "passed"
        assert server.get(f"/runs/{run}")["waiting_for"] == ["a worker with c that claims 'board 1'"]
