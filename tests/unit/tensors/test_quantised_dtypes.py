"""float4, float6, e8m0, int4 and uint4: packing, verdicts, generated inputs and files."""

import json

import numpy as np
import pytest

import ulpwatch
from tests.server import npy
from ulpwatch.inputs.generators import HARD_KINDS, apply_hard_kind, generate, parse_literal, seeded_stream
from ulpwatch.inputs.tensile import PATTERNS, check_pattern, fill_pattern
from ulpwatch.scan.scanner import COMPILED_FROM_ELEMENTS
from ulpwatch.tensors.dtypes import DTYPES, bits_of, widen
from ulpwatch.tensors.files import OutgoingFile
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import Layout, TensorType
from ulpwatch.tensors.packing import pack, unpack

FLOAT4, FLOAT6, E8M0, INT4, UINT4 = (
    DTYPES[name] for name in ("float4_e2m1fn", "float6_e2m3fn", "float8_e8m0fnu", "int4", "uint4")
)
SMALL = [dtype for dtype in DTYPES.values() if bits_of(dtype) < 8]
EXACT = [{"rule": "exact"}]


def coded(codes, dtype):
    return np.array(codes, np.uint8).view(dtype)


def drawn(dtype, shape=(64, 64), init="normal", **options):
    return generate(init, TensorType(dtype, shape), seeded_stream(0, "x"), **options)


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="tensor", **description):
        (tmp_path / name).write_bytes(content)
        return ulpwatch.load(tmp_path / name, **description)

    return write_and_load


@pytest.mark.parametrize("word", ["<i4", ">i4", "<u4"])
def test_the_first_element_is_in_a_words_lowest_bits(word):
    words = np.array([[0x76543210, 0x0FEDCBA9]], word)
    assert unpack(words, UINT4, 0).T.tolist() == [[*range(8)], [*range(9, 16), 0]]
    assert unpack(words, INT4).tolist() == [[*range(8), *range(-7, 1)]]


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_packed_bytes_are_one_little_endian_number(dtype):
    bits = bits_of(dtype)
    codes = np.random.default_rng(0).integers(2**bits, size=24).tolist()
    number = sum(code << bits * place for place, code in enumerate(codes))
    packed = pack(coded(codes, dtype)[:, None], axis=0)
    assert packed.tobytes() == number.to_bytes(3 * bits, "little")
    assert unpack(packed, dtype, axis=0).view(np.uint8).ravel().tolist() == codes


@pytest.mark.parametrize(
    ("words", "dtype", "axis", "message"),
    [
        (np.zeros(2, np.float32), FLOAT4, 0, "must come as integers"),
        (np.zeros(2, np.uint8), FLOAT6, 0, "2 bytes along axis 0"),
        (np.zeros(2, np.uint8), E8M0, 0, "only dtypes of 4 or 6 bits"),
        (np.zeros(2, np.uint8), INT4, 1, "has no axis 1"),
    ],
)
def test_what_cannot_be_unpacked_is_refused(words, dtype, axis, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        unpack(words, dtype, axis)


@pytest.mark.parametrize("dtype", [*SMALL, E8M0], ids=str)
def test_the_ulp_distance_counts_the_values_between(dtype):
    every = coded(range(min(2 ** bits_of(dtype), 255)), dtype)
    ranks = np.unique(widen(every), return_inverse=True)[1]
    for shift in (1, 5, every.size // 2):
        stats = ulpwatch.compare(every, np.roll(every, shift), EXACT).stats
        assert stats.max_ulp == np.abs(ranks - np.roll(ranks, shift)).max()
        assert stats.mean_abs == pytest.approx(np.abs(widen(every) - np.roll(widen(every), shift)).mean())


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_spare_bits_change_neither_verdict_nor_id(dtype):
    clean = coded([0, 1, 2, 7], dtype)
    dirty = (clean.view(np.uint8) | 0xC0).view(dtype)
    assert ulpwatch.compare(dirty, clean, EXACT).passed
    assert ulpwatch.verify("neg", {"x": dirty}, -widen(clean)).passed
    assert not ulpwatch.compare(dirty, -widen(clean), EXACT).passed
    assert tensor_id(dirty) == tensor_id(clean)


@pytest.mark.parametrize("rule", ["exact", "allclose", "rms", "ggml_relative"])
def test_no_float4_matches_a_nan(rule):
    for code in (0, 8):
        assert ulpwatch.compare(coded([code, 2], FLOAT4), [np.nan, 1], [{"rule": rule}]).failed


@pytest.mark.parametrize(("dtype", "right", "neighbours"), [(FLOAT4, 4, (3, 6)), (E8M0, 4, (2, 8))], ids=str)
def test_by_default_a_step_of_half_the_value_fails(dtype, right, neighbours):
    for expected in (np.array([3.6]), np.array([right], dtype)):
        assert ulpwatch.compare(np.array([right], dtype), expected).passed
        assert all(ulpwatch.compare(np.array([x], dtype), expected).failed for x in neighbours)


@pytest.mark.parametrize("dtype", [FLOAT4, E8M0, INT4], ids=str)
def test_a_large_tensor_is_read_as_a_small_one_is(dtype):
    narrow = np.tile(drawn(dtype, (1024,)), COMPILED_FROM_ELEMENTS // 1024)
    wide = widen(narrow).astype(np.float32)
    wide[-1] = 1 if wide[-1] != 1 else 2
    for pair in ((narrow, wide), (wide, narrow)):
        assert ulpwatch.compare(*pair, EXACT).checks[0].failures == 1


@pytest.mark.parametrize("init", ["normal", "uniform"])
def test_random_inputs_use_every_code_and_scales_stay_near_one(init):
    for dtype in SMALL:
        assert np.unique(drawn(dtype, init=init).view(np.uint8)).size == 2 ** bits_of(dtype)
    exponents = np.log2(widen(drawn(E8M0, init=init)))
    assert set(range(-2, 3)) <= set(exponents.flat) <= set(range(-5, 6))


def test_a_given_scale_is_taken_as_it_is():
    assert set(drawn(INT4, init="uniform", scale=2).ravel().tolist()) == {-2, -1, 0, 1, 2}


@pytest.mark.parametrize("dtype", [FLOAT4, E8M0], ids=str)
def test_no_pattern_or_hard_kind_makes_a_nan_unasked(dtype):
    stream, refused = seeded_stream(0, "x"), set()
    for kind in set(HARD_KINDS) - {"nonfinite"}:
        assert np.isfinite(widen(apply_hard_kind(kind, drawn(dtype), stream, is_first=True))).all()
    for name in PATTERNS:
        try:
            check_pattern(name, dtype)
        except ulpwatch.InputError:
            refused.add(name)
            continue
        values = fill_pattern(name, dtype, Layout.row_major((3, 4)), stream)
        assert np.isfinite(widen(values)).all() or name in ("nan", "bad_input", "bad_output")
    assert refused == ({"inf", "nan"} if dtype == FLOAT4 else {"inf", "neg_one", "denorm_min", "denorm_max"})


@pytest.mark.parametrize(
    ("dtype", "word"), [(FLOAT4, "nan"), (E8M0, "0"), (E8M0, "-2"), (INT4, "8")], ids=str
)
def test_a_written_value_that_the_dtype_lacks_is_refused(load, dtype, word):
    with pytest.raises(ulpwatch.InputError, match=f"line 2: '{word}' is not a value of {dtype}"):
        load(f"1\n{word}\n".encode(), "x.csv", dtype=dtype.name)
    with pytest.raises(ulpwatch.InputError, match=f"is not a value of {dtype}"):
        parse_literal([1, word], dtype, None)


def test_safetensors_count_elements_and_pack_them(load):
    header = {
        "four": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [2, 5]},
        "scale": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [5, 6]},
    }
    text = json.dumps(header).encode()
    data = b"\x21\xf7" + (1 | 8 << 6 | 31 << 12 | 63 << 18).to_bytes(3, "little") + b"\x80"
    tensors = load(len(text).to_bytes(8, "little") + text + data)
    assert {name: x.tolist() for name, x in tensors.items()} == {
        "four": [[0.5, 1], [6, -6]],
        "six": [0.125, 1, 7.5, -7.5],
        "scale": [2],
    }


@pytest.mark.parametrize("dtype", [FLOAT4, FLOAT6], ids=str)
def test_a_tensor_of_several_pieces_is_written_packed_and_reads_back(load, dtype):
    tensor = np.tile(drawn(dtype, (1, 1028)), (1600, 1))
    file = OutgoingFile.of("x", tensor)
    content = b"".join(file.pieces())
    assert (file.name, file.size) == ("x.safetensors", len(content))
    assert tensor_id(load(content)) == tensor_id(tensor)


def test_the_size_of_raw_bytes_tells_whether_they_are_packed(load):
    described = {"dtype": "int4", "shape": (2, 2)}
    for content in (b"\xf1\x87", b"\x01\x0f\x07\x08", np.array([1, -1, 7, -8], np.int8).tobytes()):
        assert load(content, **described).tolist() == [[1, -1], [7, -8]]
    with pytest.raises(ulpwatch.InputError, match="takes 4 bytes, or 2 packed, but the file holds 3"):
        load(bytes(3), **described)


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_a_file_of_fuller_bytes_is_not_half_read(load, dtype):
    for content in (b"\x01\x71", npy(coded([1, 0x71], DTYPES["float8_e4m3fn"]))):
        with pytest.raises(ulpwatch.InputError, match=f"the byte 0x71 is not one {dtype}.*packed"):
            load(content, dtype=dtype.name, shape=(2,))


def test_one_wrong_6_is_not_taken_for_the_end_of_float4():
    report = ulpwatch.compare(np.array([1, 2, 6]), np.array([1, 2, 9]))
    assert "saturated" not in [finding.cause for finding in report.findings]
