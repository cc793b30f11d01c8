/* Attention on [heads, seq, dim], a query at a time. `run.terms` counts the keys. */
#include "launch.h"

#define MAX_DIM 128

static int visible_keys(int query) {
    if (!run.causal) return run.terms - BUG(LAST_KEY_DROPPED);
    if (BUG(MASK_SHOWS_NEXT_KEY)) return min(query + 2, run.terms);
    if (BUG(MASK_HIDES_DIAGONAL)) return query > 0 ? query : 1;
    return query + 1;
}

static void score(float *scores, const element *q, const element *k, int keys) {
    float query[MAX_DIM], key[MAX_DIM];
    int dim = run.columns;
    float scale = BUG(SCALE_WITHOUT_ROOT) ? 1.0f / dim : 1 / sqrtf(dim);
    load_row(query, q, 0, 1, dim);
    for (int t = 0; t < keys; t++) {
        load_row(key, k, t * dim, 1, dim);
        scores[t] = dot(query, key, dim) * scale;
        if (BUG(BFLOAT_SCORES)) scores[t] = to_bfloat(scores[t]);
    }
}

static float largest(const float *x, int n) {
    float maximum = -INFINITY;
    for (int t = 0; t < n; t++) maximum = fmaxf(maximum, x[t]);
    return maximum;
}

static void materialised(float *result, float *scores, const element *v, int keys) {
    float maximum = BUG(NO_MAXIMUM) ? 0 : largest(scores, keys), values[MAX_TERMS];
    for (int t = 0; t < keys; t++) scores[t] = expf(scores[t] - maximum);
    float sum = total(scores, keys);
    for (int t = 0; t < keys; t++) scores[t] /= sum;
    for (int j = 0; j < run.columns; j++) {
        load_row(values, v, j, run.columns, keys);
        result[j] = dot(scores, values, keys);
    }
}

/* On matrix units the weights are rounded to the input's dtype before they meet the values. */
static void flash(float *result, float *scores, const element *v, int keys) {
    float maximum = -INFINITY, sum = 0;
    int dim = run.columns;
    memset(result, 0, dim * sizeof *result);
    for (int first = 0; first < keys; first += TILE) {
        int last = min(first + TILE, keys);
        float raised = fmaxf(maximum, largest(scores + first, last - first));
        float rescale = exp2f((maximum - raised) * LOG2_E);
        sum *= rescale;
        for (int j = 0; j < dim && !BUG(OUTPUT_NOT_RESCALED); j++) result[j] *= rescale;
        for (int t = first; t < last; t++) {
            float weight = exp2f((scores[t] - raised) * LOG2_E);
            sum += weight;
            if (METHOD(FLASH_ROUNDED)) weight = to_element(weight);
            for (int j = 0; j < dim; j++) result[j] = fmaf(weight, load(v, t * dim + j), result[j]);
        }
        maximum = raised;
    }
    for (int j = 0; j < dim; j++) result[j] /= sum;
}

void attention(const element *q, const element *k, const element *v, element *out) {
    float scores[MAX_TERMS], result[MAX_DIM];
    int dim = run.columns, queries = run.rows / run.heads;
    for (int i = 0; i < run.rows; i++) {
        int head = i / queries, query = i % queries, keys = visible_keys(query);
        int value_head = BUG(BLOCK_READS_WRONG_HEAD) && unlucky_rows(i) ? (head + 1) % run.heads : head;
        score(scores, q + i * dim, k + head * run.terms * dim, keys);
        (METHOD(FLASH) || METHOD(FLASH_ROUNDED) ? flash : materialised)(
            result, scores, v + value_head * run.terms * dim, keys);
        int row = BUG(HEADS_AND_QUERIES_SWAPPED) ? query * run.heads + head : i;
        for (int j = 0; j < dim; j++) store(out, row, j, result[j]);
    }
}
