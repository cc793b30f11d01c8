"""The default check follows the size of the data: it can fail, and honest rounding passes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2

import ulpwatch
from ulpwatch.cases.labels import reported_checks_digest
from ulpwatch.cases.reported import ReportedCase
from ulpwatch.rules import closeness

F = np.float32


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def atol_for(expected):
    return ulpwatch.compare(expected, expected).to_dict()["checks"][0]["params"]["atol"]


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((F, size) for size in (1e-6, 1e-20, 1e-42)),
        *((np.float64, size) for size in (1e-9, 1e-300)),
        (np.float16, 3e-6),
        (bfloat16, 1e-9),
        (float8_e5m2, 2e-5),
        (np.complex64, 1e-8),
    ],
)
def test_zeros_and_a_wrong_factor_fail_on_small_data(dtype, size, rng):
    expected = rng.standard_normal(1000) * size
    assert ulpwatch.compare(expected.astype(dtype), expected)
    assert not ulpwatch.compare(np.zeros(1000, dtype), expected.astype(dtype))
    assert not ulpwatch.compare((2 * expected).astype(dtype), expected.astype(dtype))


def test_a_sparse_gradient_is_seen_though_a_sample_misses_it():
    expected = np.zeros(1_000_003, F)
    expected[77] = 1e-7
    assert not ulpwatch.compare(np.zeros_like(expected), expected)


def test_a_mask_does_not_loosen_the_other_elements(rng):
    for mask in (-np.inf, -1e9, np.finfo(F).min):
        expected = np.where(np.tri(64, dtype=bool), rng.standard_normal((64, 64)), mask).astype(F)
        assert atol_for(expected) <= 2e-5


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(F).min / 2, -np.inf, 1e9])
@pytest.mark.parametrize("dtype", [F, np.float64, bfloat16])
@pytest.mark.parametrize(("size", "masked"), [(8, 4), (200_003, 1), (200_003, 100_000), (200_003, 200_000)])
def test_a_mask_does_not_hide_small_data(mask, dtype, size, masked, rng):
    masks = np.zeros(size)
    masks[rng.permutation(size)[:masked]] = mask
    scores = rng.standard_normal(size) * 1e-8
    expected = (scores + masks).astype(dtype)
    assert ulpwatch.compare((scores * (1 + 1e-8) + masks).astype(dtype), expected)
    assert not ulpwatch.compare(masks.astype(dtype), expected)


def test_masked_sums_have_the_atol_that_an_infinite_mask_gives(rng):
    a, b = (rng.standard_normal((128, 256)) * 1e-8).astype(F), rng.standard_normal((256, 128)).astype(F)
    seen, atols = np.tri(128, dtype=bool), set()
    for masks in (np.where(seen, F(0), F(mask)) for mask in (-1e4, -1e9, -np.inf)):
        report = ulpwatch.assert_close(a @ b + masks, a.astype(float) @ b + masks)
        atols.add(report.checks[0].params["atol"])
    assert len(atols) == 1


def test_large_data_and_the_peaks_of_a_spectrum_are_no_masks(rng):
    a, b = (rng.standard_normal((64, 256)) * 1e12).astype(F), rng.standard_normal((256, 64)).astype(F)
    ulpwatch.assert_close(a @ b, a.astype(float) @ b)
    assert atol_for(F([-1e9, 0])) == 1e-5
    for size in (1, 100, 1e4):
        wave = -size * np.cos(np.arange(2**15) * (2 * np.pi * 5 / 2**15))
        ulpwatch.assert_close(np.fft.fft(wave * 3).real / 3, np.fft.fft(wave).real)
    q = np.linalg.qr(rng.standard_normal((64, 64)))[0]
    ulpwatch.assert_close((-1e6 * q) @ q.T, -1e6 * (q @ q.T))


def test_large_rows_do_not_loosen_small_ones(rng):
    expected = (rng.standard_normal((64, 64)) * np.where(np.arange(64) % 4, 1e6, 1e-3)).astype(F)
    assert atol_for(expected) == 1e-5


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1, 1e3])
@pytest.mark.parametrize("terms", [16, 512])
def test_a_product_whose_terms_cancel_passes_at_any_scale(scale, terms, rng):
    a, b = (rng.standard_normal((64, terms)) * scale).astype(F), rng.standard_normal((terms, 64)).astype(F)
    expected = a.astype(float) @ b
    ulpwatch.assert_close(np.cumsum(a[:, None] * b.T, -1)[..., -1], expected)
    assert not ulpwatch.compare(a[:, 1:] @ b[1:], expected)


def test_an_all_zero_reference_keeps_the_usual_atol():
    assert atol_for(np.zeros(5, F)) == 1e-5


def test_the_derived_atol_is_no_change_of_checks():
    def digest(size, **given):
        report = ulpwatch.assert_close(np.full(3, size, F), np.full(3, size, F), **given)
        return reported_checks_digest(ReportedCase.parse({"name": "x", "report": report.to_dict()}))

    assert digest(1e-3) == digest(1e-9) != digest(1e-3, rtol=1.3e-6, atol=1e-5)


def test_large_data_excuse_only_noise(rng):
    ramp, large = np.arange(-500_000, 500_000).astype(F), (rng.standard_normal((64, 64)) * 1e5).astype(F)
    assert not ulpwatch.compare(ramp + 1, ramp)
    for right, wrong in ((0, 0.4), (rng.uniform(0.1, 0.4, 24), 0)):
        expected = large.astype(float) / 3
        actual = expected.astype(F)
        expected[:, 40:], actual[:, 40:] = right, wrong
        assert not ulpwatch.compare(actual, expected)
    sentinels = rng.choice(F([-1e9, 1e9]), 100_000)
    sentinels[5] = 1
    assert not ulpwatch.compare(np.where(sentinels == 1, F(1.001), sentinels), sentinels)


def test_float64_s_residue_is_a_zero_but_data_as_small_are_not(rng):
    x = rng.standard_normal((256, 64)).astype(F)
    assert ulpwatch.compare((x - x.mean(0)).mean(0), (x - x.mean(0, float)).mean(0))
    assert ulpwatch.compare(0.0, 0.1 + 0.2 - 0.3)
    assert not ulpwatch.compare(0 * x, x.astype(float) * 1e-17)


def test_the_quick_median_and_quartile_are_numpys():
    for size in range(1, 40):
        values = np.random.default_rng(size).standard_normal(size)
        assert closeness._median(values) == np.median(values)
        assert closeness._upper_quartile(values) == pytest.approx(np.quantile(values, 0.75), rel=1e-14)
