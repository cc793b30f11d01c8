import json
import subprocess
import sys

import numpy as np
import pytest

import ulpwatch
from ulpwatch.cli.main import main

EXPECTED = np.arange(12, dtype=np.float32).reshape(3, 4)
ACTUAL = np.where(EXPECTED == 6, np.nextafter(np.float32(6), np.float32(7)), EXPECTED)


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "expected.npy", EXPECTED)
    np.save(tmp_path / "actual.npy", ACTUAL)
    np.save(tmp_path / "row.npy", ACTUAL[0])
    ACTUAL.tofile(tmp_path / "actual.bin")
    EXPECTED.astype(np.float64).tofile(tmp_path / "wide.bin")
    return tmp_path


@pytest.fixture
def compare(folder, monkeypatch, capsys):
    """Runs `ulpwatch compare` in this process, in `folder`."""
    monkeypatch.chdir(folder)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ulpwatch", "compare", *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        return subprocess.CompletedProcess(arguments, exited.value.code, *capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("actual.npy expected.npy", 0, "PASSED"),
        ("actual.bin wide.bin --dtype float32 --expected-dtype float64 --shape 3,4", 0, "PASSED"),
        ("actual.npy expected.npy --expected-dtype float64", 2, "the reference is float32"),
        ("actual.bin expected.npy --dtype float32 --shape 3,4 --check ULP:Max=1", 0, "ulp passes"),
        (
            "actual.npy expected.npy --check allclose --check exact",
            1,
            "at [1, 2]: actual 6.00000048, expected 6",
        ),
        ("actual.npy expected.npy --check none", 2, "UNCHECKED"),
        ("row.npy expected.npy", 2, "shapes must be equal"),
        ("absent.npy expected.npy", 2, "cannot read absent.npy"),
        ("actual.bin expected.npy", 2, "give both dtype and shape"),
        ("actual.npy expected.npy --check ulp:2", 2, "rule:key=value"),
        ("actual.npy expected.npy --check ulp:max=two", 2, "valid number"),
        ("actual.npy expected.npy --dtype bfloat16", 2, "the files state their own dtypes"),
        ("actual.npy", 2, "Missing argument"),
    ],
)
def test_exit_status_and_message(compare, arguments, status, text):
    done = compare(*arguments.split())
    assert done.returncode == status
    assert text in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_json_is_the_librarys_report(compare):
    done = compare("actual.npy", "expected.npy", "--check", "allclose:rtol=0,atol=1e-9", "--json")
    assert (
        json.loads(done.stdout)
        == ulpwatch.compare(ACTUAL, EXPECTED, [{"rule": "allclose", "rtol": 0, "atol": 1e-9}]).to_dict()
    )


def test_text_needs_no_flags(folder, compare):
    np.savetxt(folder / "ACTUAL.CSV", ACTUAL, "%.9g", ";", header="a;b;c;d", comments="")
    done = compare("ACTUAL.CSV", "expected.npy", "--json")
    assert json.loads(done.stdout) == ulpwatch.compare(ACTUAL, EXPECTED).to_dict()


def test_many_tensors_get_a_result_each(folder, compare):
    np.savez(folder / "a.npz", same=ACTUAL, wrong=ACTUAL + 1, bent=ACTUAL.T, extra=ACTUAL)
    np.savez(folder / "e.npz", same=EXPECTED, wrong=EXPECTED, bent=EXPECTED, lost=EXPECTED)
    done = compare("a.npz", "e.npz", "--json")
    printed = json.loads(done.stdout)
    results = {result["name"]: result for result in printed["results"]}
    assert (done.returncode, printed["status"]) == (1, "failed")
    assert {name: result["status"] for name, result in results.items()} == {
        "same": "passed",
        "wrong": "failed",
        "bent": "error",
        "lost": "error",
        "extra": "error",
    }
    assert results["same"]["report"] == ulpwatch.compare(ACTUAL, EXPECTED).to_dict()
    assert "'lost' is missing from the actual file" in compare("a.npz", "e.npz").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("x.npz xy.npz", 2, "'y' is missing from the actual file"),
        ("xy.npz x.npz", 2, "'y' is missing from the expected file"),
        ("x.npz z.npz", 2, "'z' is missing"),
        ("x.npz z.npz --expected-name z", 0, "PASSED"),
        ("actual.npy xy.npz", 2, "pick one by name: x, y"),
        ("actual.npy xy.npz --name y", 0, "PASSED"),
        ("actual.npy expected.npy --name y", 2, "has no names"),
    ],
)
def test_names(folder, compare, arguments, status, text):
    for names in ("x", "xy", "z"):
        np.savez(folder / f"{names}.npz", **dict.fromkeys(names, EXPECTED))
    done = compare(*arguments.split())
    assert done.returncode == status
    assert text in done.stdout + done.stderr
