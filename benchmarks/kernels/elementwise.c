/* Kernels with no sum: GELU, exp, add, mul and reflection padding. */
#include "launch.h"

#define EACH_ELEMENT for (int i = 0, at = 0; i < run.rows; i++) for (int j = 0; j < run.columns; j++, at++)
#define SQRT_HALF 0.70710678f

static float gelu_by_tanh(float x) {
    float inner = 0.79788456f * (x + (BUG(CUBIC_COEFFICIENT_TYPO) ? 0.044175f : 0.044715f) * x * x * x);
    if (BUG(TANH_BY_OVERFLOWING_EXP)) return 0.5f * x * (1 + (expf(2 * inner) - 1) / (expf(2 * inner) + 1));
    return METHOD(REARRANGED) ? x / (1 + expf(-2 * inner)) : 0.5f * x * (1 + tanhf(inner));
}

static float gelu_of(float x) {
    if (BUG(QUICK_GELU)) return x / (1 + expf(-1.702f * x));
    if (BUG(OTHER_GELU) ? !run.tanh : run.tanh) return gelu_by_tanh(x);
    if (BUG(HALF_FORGOTTEN)) return x * (1 + erff(x * SQRT_HALF));
    return METHOD(REARRANGED) ? 0.5f * x * erfcf(-x * SQRT_HALF) : 0.5f * x * (1 + erff(x * SQRT_HALF));
}

void gelu(const element *x, const element *unused, const element *unused_too, element *out) {
    EACH_ELEMENT {
        float value = gelu_of(load(x, at));
        if (BUG(REMAINDER_USES_TANH) && edge_column(j)) value = gelu_by_tanh(load(x, at));
        if (BUG(APPLIED_TWICE_IN_PLACE) && unlucky_element(i, j)) value = gelu_of(value);
        if (BUG(BLOCKS_OVERLAP_IN_PLACE) && unlucky_tile(i, j)) value = gelu_of(value);
        store(out, i, j, value);
    }
}

/* exp(x) = 2^n exp(r), with ln 2 in two parts so that r is nearly exact, then Taylor's series. */
static float exp_by_polynomial(float x, int degree) {
    float n = rintf(x * LOG2_E), series = 1;
    float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
    for (int k = degree; k > 0; k--) series = fmaf(series, r / k, 1);
    return ldexpf(series, (int)n);
}

static float exp_of(float x, int j) {
    if (BUG(ARGUMENT_CLAMPED)) x = fminf(x, 5);
    if (BUG(EXPM1_FOR_EXP)) return expm1f(x);
    if (BUG(LOG2_E_TO_FOUR_DIGITS)) return exp2f(x * 1.443f);
    if (BUG(LANE_SHORT_POLYNOMIAL) && j % 4 == run.position % 4) return exp_by_polynomial(x, 2);
    if (BUG(REMAINDER_USES_EXP2) && edge_column(j)) return exp2f(x);
    return METHOD(POLYNOMIAL) ? exp_by_polynomial(x, 7) : expf(x);
}

void exponential(const element *x, const element *unused, const element *unused_too, element *out) {
    EACH_ELEMENT store(out, i, j, exp_of(load(x, at), j));
}

static float second_operand(const element *b, int at, int i, int j) {
    if (BUG(PAIR_BROADCASTS_LOW_HALF) && j % 2) return load(b, at - 1);
    if (BUG(STALE_DOUBLE_BUFFER) && unlucky_tile(i, j)) return load(b, at - TILE);
    if (BUG(READ_BEFORE_WRITE) && unlucky_element(i, j)) return load(b, at / 2);
    if (BUG(MASK_OFF_BY_ONE) && j == run.columns - 1) return 0;
    return load(b, at);
}

void add(const element *a, const element *b, const element *unused, element *out) {
    EACH_ELEMENT store(out, i, j, load(a, at) + second_operand(b, at, i, j));
}

void mul(const element *a, const element *b, const element *unused, element *out) {
    EACH_ELEMENT store(out, i, j, load(a, at) * second_operand(b, at, i, j));
}

static int mirrored(int k, int n) {
    if (k < 0) return BUG(BOTH_EDGES_REPEATED) ? -k - 1 : -k;
    if (k < n) return k;
    return 2 * (n - 1) - k + (BUG(BOTH_EDGES_REPEATED) || BUG(RIGHT_EDGE_REPEATED));
}

void pad_reflect_1d(const element *x, const element *unused, const element *unused_too, element *out) {
    int n = run.terms, left = BUG(PADS_SWAPPED) ? run.columns - n - run.left : run.left;
    EACH_ELEMENT {
        int k = j - left;
        if (BUG(RIGHT_PAD_SKIPPED) && k >= n) continue;
        store(out, i, j, BUG(ZERO_PADDING) && (k < 0 || k >= n) ? 0 : load(x, i * n + mirrored(k, n)));
    }
}
