"""`ulpwatch model`, and the model in the demo. The command runs in this process, which has PyTorch loaded."""

import json
import subprocess
import sys

import numpy as np
import pytest
from fastapi.testclient import TestClient

from tests.server import wait_for
from ulpwatch.cli.main import main
from ulpwatch_server import demo
from ulpwatch_server.main import create_app

SOURCE = """
import sys, torch
from collections import OrderedDict

print("loading")

class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)

def build(act=torch.nn.Tanh, first="fc"):
    torch.manual_seed(0)
    return Net(OrderedDict({first: torch.nn.Linear(8, 8), "act": act()})).eval()

reference, renamed, x = build(), build(first="dense"), torch.linspace(-1, 1, 32).reshape(4, 8)
wrong = lambda: build(torch.nn.Sigmoid)
keywords = lambda: {"x": x}
needs = lambda size: None
quits = lambda: sys.exit(0)
number = 3
"""
USUAL = "--reference", "cli_net.py:reference", "--inputs", "x.npy"
X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, torch):
    made = tmp_path_factory.mktemp("model")
    (made / "cli_net.py").write_text(SOURCE)
    (made / "names.json").write_text('{"dense": "fc"}')
    (made / "deep.json").write_text("[" * 100_000)
    np.save(made / "x.npy", X)
    np.savez(made / "x.npz", x=X)
    np.savez(made / "y.npz", y=X)
    return made


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ulpwatch", "model", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_wrong_port_exits_with_1_and_has_a_report_and_a_page(command, folder):
    status, out, _ = command("cli_net.py:wrong", *USUAL, "--json", "--html", "page.html")
    assert (status, json.loads(out)["first_failure"]) == (1, "act")
    assert 'id="layer-2"' in (folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ("cli_net.py:build --inputs cli_net.py:x --precision inputs=tf32,fast_math=true", "fc act (model)"),
        ("cli_net:renamed --reference cli_net:build --inputs x.npz --names dense=fc", "fc act (model)"),
        ("cli_net:renamed --reference cli_net:build --inputs x.npy --names names.json", "fc act (model)"),
        ("cli_net:build --inputs cli_net:keywords --backward", "fc act (model) act.grad fc.grad"),
    ],
)
def test_each_way_to_name_a_model_and_its_inputs(command, arguments, parts):
    status, out, _ = command(*arguments.split(), "--json")
    assert (status, " ".join(json.loads(out)["parts"]).removesuffix(" (model).grad")) == (0, parts)


def test_a_pass_without_a_reference_says_what_it_could_not_find(command):
    status, _, errors = command("cli_net.py:wrong", "--inputs", "x.npy")
    assert (status, "a wrong formula would pass" in errors) == (0, True)


def test_dumps_are_a_path(command, folder):
    np.savez(folder / "dumps.npz", fc=X, act=np.tanh(X))
    status, out, _ = command("dumps.npz", *USUAL)
    assert (status, "module is fc" in out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cli_net.py --inputs x.npy", "PORT: say what to take from cli_net.py"),
        ("nowhere.py:net --inputs x.npy", "there is no file"),
        ("no_such.module:net --inputs x.npy", "there is no module 'no_such'"),
        ("cli_net.py:biuld --inputs x.npy", "'build'"),
        ("cli_net.py:needs --inputs x.npy", "missing a required argument: 'size'"),
        ("cli_net.py:number --inputs x.npy", "expected a module"),
        ("cli_net.py:quits --inputs x.npy", "sys.exit(0)"),
        ("cli_net.py:build --inputs z.npy", "--inputs: there is no file or folder 'z.npy'"),
        ("cli_net.py:build --inputs y.npz", "--inputs: they do not fit forward(x)"),
        ("cli_net.py:build --inputs x.npy --reference x.npz", "--reference: expected a PyTorch model"),
        ("x.npz --inputs x.npy", "--reference: dumps need one"),
        ("cli_net.py:build --inputs x.npy --precision tf32", "--precision: cannot read 'tf32'"),
        ("cli_net.py:build --inputs x.npy --names a=b,a=c", "--names: 'a' is given twice"),
        ("cli_net.py:build --inputs x.npy --names deep.json", "cannot read 'deep.json'"),
        ("cli_net.py:build --inputs x.npy --html cli_net.py", "would be overwritten"),
        ("cli_net.py:build --inputs x.npy --server unused", "--project: a server needs a project"),
    ],
)
def test_bad_input_exits_with_2_and_names_its_cause(command, arguments, message):
    status, out, errors = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in errors
    assert "Traceback" not in errors


def test_a_result_is_posted_under_its_labels(command, server):
    labels = "--project", "model-command", "--commit", "c1", "--device", "npu", "--no-detect"
    status, _, errors = command(
        "cli_net.py:wrong", *USUAL, *labels, "--server", server.url, "--data", server.data
    )
    history = server.get("/projects/model-command/history", case="cli_net.py:wrong", device="npu", part="act")
    assert (status, history["first_bad"]) == (1, "c1")
    assert f"/results/{history['items'][0]['result_id']}" in errors


def test_without_pytorch_the_command_says_what_is_missing():
    script = "import sys; sys.modules['torch'] = None; from ulpwatch.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "model", "a", "--inputs", "b"], capture_output=True)
    assert (done.returncode, b"pip install torch" in done.stderr) == (2, True)


def test_the_demo_has_a_layer_that_drifts_and_then_breaks(service, torch, monkeypatch):
    page = "http://testserver/projects/demo-model"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert "pip install torch" in demo.start_model_demo(service, "http://testserver")
    assert demo.start_model_demo(service, "http://testserver").startswith(f"{page} (")
    app = create_app(service)
    with TestClient(app, headers={"Authorization": f"Bearer {app.state.admin_token}"}) as client:
        wait_for(lambda: client.get("/api/v1/runs/3").is_success, "the model's runs")
        query = {"case": "transformer", "part": "blocks.0.down"}
        steps = client.get("/api/v1/projects/demo-model/history", params=query).json()["items"]
    found = [(step["status"], bool(step["drift"])) for step in reversed(steps)]
    assert found == [("passed", False), ("passed", True), ("failed", False)]
    assert demo.start_model_demo(service, "http://testserver") == page
