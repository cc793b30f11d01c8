/* Softmax, RMSNorm and LayerNorm of each row. */
#include "launch.h"

static float online_total(const float *row, int n) {
    float maximum = -INFINITY, sum = 0;
    for (int j = 0; j < n; j++) {
        float raised = fmaxf(maximum, row[j]);
        sum = sum * expf(maximum - raised) + expf(row[j] - raised);
        maximum = raised;
    }
    return sum;
}

void softmax(const element *x, const element *unused, const element *unused_too, element *out) {
    float row[MAX_TERMS], powers[MAX_TERMS], previous = 1;
    int n = run.columns;
    for (int i = 0; i < run.rows; i++) {
        float maximum = -INFINITY;
        load_row(row, x, i * n, 1, n);
        for (int j = 0; j < n; j++) maximum = fmaxf(maximum, row[j]);
        if (BUG(NO_MAXIMUM)) maximum = 0;
        for (int j = 0; j < n; j++)
            powers[j] = METHOD(EXP2) ? exp2f((row[j] - maximum) * LOG2_E) : expf(row[j] - maximum);
        float sum = METHOD(ONLINE) ? online_total(row, n) : total(powers, n);
        if (BUG(EPSILON_IN_DENOMINATOR)) sum += 1e-3f;
        float divisor = BUG(STALE_STATISTIC) && unlucky_rows(i) ? previous : sum;
        for (int j = 0; j < n; j++) {
            float value = METHOD(SEQUENTIAL) ? powers[j] / divisor : powers[j] * (1 / divisor);
            store(out, i, j, BUG(REMAINDER_NOT_NORMALISED) && edge_column(j) ? powers[j] : value);
        }
        previous = sum;
    }
}

static float inverse_deviation(float variance) {
    if (BUG(NO_EPS)) return 1 / sqrtf(variance);
    if (BUG(EPS_OUTSIDE_ROOT)) return 1 / (sqrtf(variance) + run.eps);
    if (BUG(EPS_FIXED_AT_1E_5)) return 1 / sqrtf(variance + 1e-5f);
    if (BUG(EPS_FIXED_AT_1E_12)) return 1 / sqrtf(variance + 1e-12f);
    return 1 / sqrtf(variance + run.eps);
}

static float weight_at(const element *weight, int j) {
    if (BUG(REMAINDER_NOT_WEIGHTED) && edge_column(j)) return 1;
    if (BUG(LAST_LANE_WRONG_WEIGHT) && j % LANES == LANES - 1) j--;
    return load(weight, j);
}

void rms_norm(const element *x, const element *weight, const element *unused, element *out) {
    float row[MAX_TERMS];
    int n = run.columns, count = n;
    if (BUG(MEAN_OVER_PADDED_LENGTH)) count = whole_tiles(n + TILE - 1);
    if (BUG(SUM_FOR_MEAN)) count = 1;
    for (int i = 0; i < run.rows; i++) {
        load_row(row, x, i * n, 1, n);
        float scale = inverse_deviation(dot(row, row, n) / count);
        for (int j = 0; j < n; j++) {
            float normalised = METHOD(ROUND_THEN_WEIGHT) ? to_element(row[j] * scale) : row[j] * scale;
            store(out, i, j, normalised * weight_at(weight, j));
        }
    }
}

struct moments {
    float mean, squares;
};

static struct moments welford(const float *row, int n) {
    float mean = 0, squares = 0;
    for (int j = 0; j < n; j++) {
        float step = row[j] - mean;
        mean += step / (j + 1);
        squares += step * (row[j] - mean);
    }
    return (struct moments){mean, squares};
}

static struct moments two_pass(const float *row, int n) {
    float mean = total(row, n) / n, centred[MAX_TERMS];
    if (BUG(ONE_PASS_VARIANCE)) return (struct moments){mean, fmaxf(dot(row, row, n) / n - mean * mean, 0) * n};
    for (int j = 0; j < n; j++) centred[j] = row[j] - mean;
    return (struct moments){mean, dot(centred, centred, n)};
}

void layer_norm(const element *x, const element *weight, const element *bias, element *out) {
    float row[MAX_TERMS], mean = 0;
    int n = run.columns;
    for (int i = 0; i < run.rows; i++) {
        load_row(row, x, i * n, 1, n);
        struct moments moments = METHOD(WELFORD) ? welford(row, n) : two_pass(row, n);
        if (!(BUG(ODD_ROWS_REUSE_MEAN) && i % 2)) mean = moments.mean;
        float scale = inverse_deviation(moments.squares / (BUG(VARIANCE_OVER_N_MINUS_1) ? n - 1 : n));
        for (int j = 0; j < n; j++) {
            float normalised = (row[j] - mean) * scale, gain = weight_at(weight, j), shift = load(bias, j);
            store(out, i, j, METHOD(FMA) ? fmaf(normalised, gain, shift) : normalised * gain + shift);
        }
    }
}
