/* Dot products and sums in float32, in the orders that real kernels use. */
#include "launch.h"

static float accumulate(float sum, float a, float b) {
    if (BUG(HALF_ACCUMULATOR)) return to_half(sum + a * b);
    if (BUG(BFLOAT_ACCUMULATOR)) return to_bfloat(sum + a * b);
    return METHOD(FMA) ? fmaf(a, b, sum) : sum + a * b;
}

static float sequential(const float *a, const float *b, int n) {
    float sum = 0;
    for (int k = 0; k < n; k++) sum = accumulate(sum, a[k], b[k]);
    return sum;
}

static float pairwise(const float *a, const float *b, int n) {
    if (n <= 2) return sequential(a, b, n);
    return accumulate(pairwise(a, b, n / 2), pairwise(a + n / 2, b + n / 2, n - n / 2), 1);
}

static float blocked(const float *a, const float *b, int n) {
    float sum = 0;
    for (int k = 0; k < n; k += 2 * TILE) sum = accumulate(sum, sequential(a + k, b + k, min(2 * TILE, n - k)), 1);
    return sum;
}

static float lanes(const float *a, const float *b, int n) {
    float sums[LANES] = {0};
    for (int k = 0; k < n; k++) sums[k % LANES] = accumulate(sums[k % LANES], a[k], b[k]);
    if (BUG(SHUFFLE_MISSES_A_LANE)) sums[LANES - 1] = 0;
    for (int width = LANES / 2; width > 0; width /= 2)
        for (int lane = 0; lane < width; lane++) sums[lane] = accumulate(sums[lane], sums[lane + width], 1);
    return sums[0];
}

static float split(const float *a, const float *b, int n) {
    int length = (n + SPLITS - 1) / SPLITS;
    float sum = 0;
    for (int part = 0, k = 0; k < n; part++, k += length) {
        float partial = sequential(a + k, b + k, min(length, n - k));
        if (BUG(SPLIT_PART_LOST) && part == run.position % SPLITS) continue;
        sum = accumulate(sum, BUG(HALF_WORKSPACE) ? to_half(partial) : partial, 1);
    }
    return sum;
}

float dot(const float *a, const float *b, int n) {
    if (BUG(LAST_TERM_DROPPED)) n--;
    if (BUG(FIRST_TERM_DROPPED)) a++, b++, n--;
    if (BUG(REMAINDER_DROPPED)) n = whole_tiles(n);
    if (METHOD(PAIRWISE)) return pairwise(a, b, n);
    if (METHOD(BLOCKED)) return blocked(a, b, n);
    if (METHOD(LANES)) return lanes(a, b, n);
    if (METHOD(SPLIT)) return split(a, b, n);
    return sequential(a, b, n);
}

float total(const float *x, int n) {
    static float ones[MAX_TERMS];
    for (int k = 0; k < n; k++) ones[k] = 1;
    return dot(x, ones, n);
}
