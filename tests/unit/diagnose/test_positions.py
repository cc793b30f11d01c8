import numpy as np
import pytest

from tests.unit.diagnose.samples import BFLOAT16, causes, compared, normal, spoiled, verified

S = np.s_


@pytest.mark.parametrize(
    ("shape", "where", "cause", "message"),
    [
        ((33, 47), S[:, 32:], "tail", "Only the last 15 columns are wrong: 47 = 2 x 16 + 15."),
        ((33, 47), S[32:], "tail", "Only the last row is wrong: 33 = 2 x 16 + 1."),
        ((3, 70, 16), S[:, 64:], "tail", "Only the last 6 rows are wrong: 70 = 4 x 16 + 6."),
        ((1000,), S[768:], "tail", "Only the last 232 elements are wrong: 1,000 = 3 x 256 + 232."),
        ((20, 64), S[:, 63], "tail", "Only the last column is wrong: 64 = 63 + 1."),
        ((64, 64), S[16:32, 48:], "tile", "Only one block is wrong: rows 16 to 31, columns 48 to 63."),
        ((99, 47), S[16:32, 32:], "tile", "Only one block is wrong: rows 16 to 31, columns 32 to 46."),
        ((1000,), S[128:192], "tile", "Only one block is wrong: elements 128 to 191."),
        ((33, 47), S[:, 3::4], "periodic", "Only one column in every 4 is wrong: index mod 4 = 3."),
        ((50, 47), S[2::7], "periodic", "Only one row in every 7 is wrong: index mod 7 = 2."),
        ((1000,), S[31::32], "periodic", "Only one element in every 32 is wrong: index mod 32 = 31."),
        ((33, 47), S[5, 46], "sparse", "Only 1 of 1,551 elements is wrong, at [5, 46]."),
        (
            (33, 47),
            ([1, 9, 20, 30], [40, 3, 17, 8]),
            "sparse",
            "Only 4 of 1,551 elements are wrong, scattered from [1, 40] on.",
        ),
    ],
)
def test_the_place_of_the_errors_is_named(shape, where, cause, message):
    expected = normal(*shape)
    assert compared(spoiled(expected, where), expected) == [(cause, message)]


def test_both_edges_make_one_tail():
    expected = normal(35, 47)
    assert compared(spoiled(spoiled(expected, S[32:]), S[:32, 32:]), expected) == [
        (
            "tail",
            "Only the last 3 rows and the last 15 columns are wrong: 35 = 2 x 16 + 3 and 47 = 2 x 16 + 15.",
        )
    ]


def test_several_blocks_are_counted():
    expected = normal(128, 128)
    actual = spoiled(spoiled(expected, S[16:32, 64:80]), S[96:112, :16])
    assert compared(actual, expected) == [
        ("tile", "Only 2 blocks are wrong, the first at rows 16 to 31, columns 64 to 79.")
    ]


@pytest.mark.parametrize(
    ("where", "cause"), [(S[:, 64:], "tail"), (S[16:32, 32:48], "tile"), (S[:, 1::8], "periodic")]
)
@pytest.mark.parametrize(
    ("dtype", "size", "check"),
    [
        (np.float32, 1, {"rule": "allclose", "atol": 2, "rtol": 0}),
        (np.float32, 1, {"rule": "pcc", "min": 0.9999}),
        (BFLOAT16, 0.005, {"rule": "ulp", "max": 1}),
    ],
)
def test_a_region_is_found_when_the_rule_rejects_little_or_none_of_it(where, cause, dtype, size, check):
    expected = normal(70, 75, dtype=dtype)
    assert causes(compared(spoiled(expected, where, size), expected, [check])) == [cause]


@pytest.mark.parametrize(
    ("where", "value", "ranked"),
    [
        (S[:, 32:], 0, ["tail", "zeros"]),
        (S[:, 32:], np.inf, ["nonfinite", "tail"]),
        (S[:, 32:], np.nan, ["nonfinite", "tail"]),
        (S[8:16], 0, ["zeros", "tile"]),
        (S[:], 0, ["zeros"]),
        (S[:], np.inf, ["nonfinite"]),
        (S[4, 4], np.inf, ["nonfinite", "sparse"]),
    ],
)
def test_a_region_and_its_contents_are_both_given(where, value, ranked):
    expected = normal(33, 47)
    actual = expected.copy()
    actual[where] = value
    found = compared(actual, expected)
    assert causes(found) == ranked
    assert any(f"{actual[where].size:,} of 1,551 elements hold" in message for _, message in found)


def test_an_array_that_was_never_poisoned_is_not_unwritten():
    expected = np.arange(600, dtype=np.int32).reshape(20, 30)
    actual = expected.copy()
    actual[7] = -(2**31)
    assert causes(compared(actual, expected)) == ["tile"]


@pytest.mark.parametrize("size", [2, 40, 200, 1000])
def test_zeros_where_the_reference_is_mostly_zero(size):
    eye = np.eye(size, dtype=np.float32)
    assert causes(verified("matmul", {"a": eye, "b": eye}, 0 * eye)) == ["zeros"]
    if size > 2:
        assert causes(compared(eye * (np.arange(size) < size // 2), eye)) == ["zeros"]
        assert "zeros" not in causes(compared(np.roll(eye, 1, 1), eye))


def test_an_overflow_is_given_its_threshold():
    expected = np.linspace(0, 1000, 1000, dtype=np.float32)
    cause, message = compared(np.where(expected > 768, np.inf, expected), expected)[0]
    assert (cause, message.endswith("from a magnitude of 769 up.")) == ("nonfinite", True)


def test_a_sampled_check_says_that_it_saw_a_sample():
    expected = normal(200, 47)
    [(cause, message)] = compared(spoiled(expected, S[:, 32:]), expected, elements_to_validate=3000)
    assert cause == "tail"
    assert message.startswith("In a sample of 3,134 elements, only the last 15 columns")


def test_a_fault_is_found_beneath_a_rule_that_rejects_correct_elements_too():
    expected = normal(33, 47)
    actual = spoiled(spoiled(expected, S[:], 1e-4), S[:, 32:])
    [(cause, message)] = compared(actual, expected)
    assert cause == "tail"
    assert message.startswith("Counting errors above 0.0")


@pytest.mark.parametrize(
    ("shape", "right", "words"),
    [
        ((96, 96), S[:32, :32], "rows 0 to 31, columns 0 to 31"),
        ((256, 512), S[:16, :8], "rows 0 to 15, columns 0 to 7"),
        ((200, 40), S[:32], "rows 0 to 31, columns 0 to 39"),
        ((3, 64, 64), S[:, :16, :16], "axis-0 slices 0 to 2, rows 0 to 15, columns 0 to 15"),
        ((4096,), S[:256], "elements 0 to 255"),
        ((70, 100), np.arange(7000).reshape(70, 100) < 256, "elements 0 to 255 in row-major order"),
        ((1024, 1024), S[:8, :8], "rows 0 to 7, columns 0 to 7"),
    ],
)
def test_every_tile_but_the_first(shape, right, words):
    expected = normal(*shape)
    for actual, ranked in ((normal(*shape, seed=1), ["tile"]), (0 * expected, ["zeros", "tile"])):
        actual[right] = expected[right]
        found = compared(actual, expected)
        assert causes(found) == ranked
        assert found[-1][1].endswith(f"the first block is right: {words}.")


def test_a_start_that_the_data_leave_right_is_no_first_tile():
    expected = normal(64, 64)
    growing = (
        expected
        + normal(64, 64, seed=1) * np.float32(1e-7) * np.float32(1.4) ** np.arange(64, dtype="f4")[:, None]
    )
    assert "first block" not in compared(growing, expected)[0][1]
    assert causes(compared(spoiled(expected, S[1:]), expected)) == ["unknown"]
    expected[:8] = 0
    assert causes(compared(expected * normal(64, 64, seed=1), expected)) == ["unknown"]
