import json
import subprocess
import sys

import numpy as np
import pytest

import ulpwatch


def test_statistics_cover_the_finite_pairs():
    actual = np.array([1, 2 + 2**-21, 0.5, -4, np.nan, np.inf], np.float32)
    expected = np.array([1, 2, 0, -3, 7, np.inf], np.float32)
    stats = ulpwatch.compare(actual, expected).to_dict()["stats"]
    errors = np.array([0, 2**-21, 0.5, -1])
    histogram = {
        (entry["min"], entry["max"]): entry["count"] for entry in stats.pop("ulp_histogram") if entry["count"]
    }
    assert histogram == {(0, 0): 1, (2, 3): 1, (2**22, 2**23 - 1): 1, (2**29, 2**30 - 1): 1}
    assert stats == pytest.approx(
        {
            "count": 6,
            "finite": 4,
            "nonfinite_mismatches": 1,
            "max_abs": 1,
            "mean_abs": np.abs(errors).mean(),
            "mean_signed": errors.mean(),
            "max_rel": 1 / 3,
            "max_ulp": 0x3F000000,
            "rmse": np.sqrt((errors**2).mean()),
            "cosine": 17 / np.sqrt(21.25 * 14),
        }
    )


def test_undefined_statistics_are_null_and_the_report_is_strict_json():
    report = ulpwatch.compare([np.nan, -np.inf], [np.inf, 1.0]).to_dict()
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert report["stats"]["max_abs"] is None
    assert [(entry["actual"], entry["expected"]) for entry in report["mismatches"]] == [
        ("NaN", "Infinity"),
        ("-Infinity", 1),
    ]
    assert ulpwatch.compare([1.0], [0.0]).to_dict()["stats"]["max_rel"] is None


def test_mismatches_are_the_worst_rejected_elements_in_order():
    expected = np.ones((4, 9, 11), np.float32)
    actual = expected + np.random.default_rng(6).random(expected.shape, np.float32)
    worst = np.column_stack(np.unravel_index(np.argsort(-actual, axis=None)[:20], actual.shape))
    assert [
        entry["index"] for entry in ulpwatch.compare(actual, expected).to_dict()["mismatches"]
    ] == worst.tolist()
    assert ulpwatch.compare(actual, expected, [{"rule": "allclose", "atol": 2}]).to_dict()["mismatches"] == []


def test_integer_mismatches_are_exact_and_ranked_by_size():
    report = ulpwatch.compare(np.array([2**62 + 1, 5]), np.array([2**62, 50])).to_dict()
    assert [(entry["actual"], entry["expected"]) for entry in report["mismatches"]] == [
        (5, 50),
        (2**62 + 1, 2**62),
    ]


@pytest.mark.parametrize("shape", [(), (1,), (100_003,), (1000, 3), (3, 70_001), (7, 300, 301)])
def test_the_heatmap_marks_the_one_cell_that_holds_a_bad_element(shape):
    expected = np.ones(shape, np.float32)
    actual = expected.copy()
    number = actual.size * 7 // 9
    actual.flat[number] = 2
    heatmap = ulpwatch.compare(actual, expected).heatmap
    row, column = divmod(number, shape[-1] if shape else 1)
    assert np.argwhere(heatmap.cells > 1).tolist() == [
        [row // heatmap.cell_shape[0], column // heatmap.cell_shape[1]]
    ]
    assert max(heatmap.cells.shape) <= 256


def test_a_failed_report_is_false_and_assert_close_raises_its_summary():
    assert not ulpwatch.compare([1.0], [2.0])
    with pytest.raises(
        AssertionError, match=r"allclose rejects 1 of 2 elements(?s:.*)at \[1\]: actual 5, expected 2"
    ):
        ulpwatch.assert_close([1.0, 5.0], [1.0, 2.0])
    assert ulpwatch.assert_close([1.0, 5.0], [1.0, 2.0], atol=3).passed


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ONES, ONES[0]), r"shapes must be equal.*\[2, 3\].*\[3\]"),
        ((ONES, ONES, []), "an empty list would pass anything"),
        ((ONES, ONES, {"rule": "exact"}), "checks: expected a list"),
        (
            (ONES, ONES, [{"rule": "alclose"}]),
            r"checks\[0\].rule: unknown rule 'alclose'. Did you mean 'allclose'",
        ),
        ((ONES, ONES, [{"rule": "allclose", "rtoll": 1}]), "unknown key 'rtoll'. Did you mean 'rtol'"),
        ((ONES, ONES, [{"rule": "allclose", "atol": np.nan}]), r"checks\[0\].atol: .*finite"),
        ((ONES, ONES, [{"rule": "allclose", "atol": -1}]), "greater than or equal to 0"),
        ((ONES, ONES, [{"rule": "ulp"}]), r"checks\[0\].max: this key is required"),
        ((ONES, ONES, [{"rule": "auto"}]), "auto derives its tolerance from an op"),
        ((ONES, ONES, [{"rule": "tosa_dot_2023", "ks": 3}]), "`bound`"),
        ((ONES, ONES + 1j), "expected is complex"),
        ((None, ONES), "actual: expected a tensor of numbers, got None"),
        ((ONES, [[1], [2, 3]]), "expected: cannot read this list"),
        ((ONES.astype("datetime64[s]"), ONES), "unknown dtype 'datetime64"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        ulpwatch.compare(*arguments)


def test_a_small_comparison_loads_neither_llvm_nor_the_service():
    program = (
        "import sys, ulpwatch; ulpwatch.compare(1.0, 1.0); "
        "print({'llvmlite', 'ulpwatch_server'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_assert_close_takes_the_keywords_that_existing_suites_use():
    for keywords in ({"msg": "layer 3"}, {"err_msg": "layer 3"}, {"msg": lambda text: f"layer 3\n{text}"}):
        with pytest.raises(AssertionError, match=r"^layer 3\nFAILED"):
            ulpwatch.assert_close([1.0], [2.0], **keywords)
    single, double = np.ones(2, np.float32), np.ones(2)
    assert ulpwatch.assert_close(single, double, check_dtype=False).passed
    with pytest.raises(AssertionError, match="actual is float32, expected is float64"):
        ulpwatch.assert_close(single, double, check_dtype=True)


def test_a_pass_imports_no_diagnosis():
    program = (
        "import sys, numpy, ulpwatch; x = numpy.ones(4); assert ulpwatch.compare(x, x); "
        "assert ulpwatch.verify('add', {'a': x, 'b': x}, 2 * x); "
        "print([name for name in sys.modules if name.startswith('ulpwatch.diagnose.')])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[]"
