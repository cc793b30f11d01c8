/* The matrix product and the sum of each row. */
#include "launch.h"

static int source_row(int i) {
    if (BUG(EDGE_ROWS_CLAMPED) && edge_row(i)) return whole_tiles(run.rows) - 1;
    if (BUG(UNROLLED_ROW_TYPO) && i % 4 == 3) return i - 1;
    return i;
}

static float product(const float *row, const float *column, int i, int j) {
    int n = run.terms;
    if (BUG(EDGE_COLUMNS_DROP_REMAINDER) && edge_column(j)) n = whole_tiles(n);
    if (BUG(LOST_ATOMIC_UPDATE) && unlucky_element(i, j)) n -= n / SPLITS;
    float sum = dot(row, column, n);
    if (BUG(TILE_REPEATS_A_STEP) && unlucky_tile(i, j)) sum += dot(row, column, TILE);
    if (BUG(EDGE_ROWS_REPEAT_A_TERM) && edge_row(i)) sum += row[n - 1] * column[n - 1];
    if (BUG(LANE_NOT_CLEARED) && j % LANES == run.position % LANES) sum += row[0] * column[0];
    /* Garbage is masked by a product with zero, where it needs a select. */
    if (BUG(PADDING_TIMES_ZERO) && edge_column(j)) sum += 0 * NAN;
    if (BUG(ACCUMULATOR_STARTS_AT_ONE)) sum += 1;
    return sum;
}

void matmul(const element *a, const element *b, const element *unused, element *out) {
    float row[MAX_TERMS], column[MAX_TERMS];
    for (int i = 0; i < run.rows; i++) {
        load_row(row, a, source_row(i) * run.terms, 1, run.terms);
        for (int j = 0; j < run.columns; j++) {
            load_row(column, b, j, run.columns, run.terms);
            if (BUG(MISSING_BARRIER) && unlucky_tile(i, j)) load_row(column, b, j - TILE, run.columns, TILE);
            store(out, i, j, product(row, column, i, j));
        }
    }
}

void sum(const element *x, const element *unused, const element *unused_too, element *out) {
    float row[MAX_TERMS];
    for (int i = 0; i < run.rows; i++) {
        int n = run.terms;
        load_row(row, x, i * n, 1, n);
        if (BUG(LOST_ATOMIC_UPDATE) && unlucky_element(i, 0)) n -= n / SPLITS;
        float value = total(row, n);
        if (BUG(MEAN_FOR_SUM)) value /= n;
        if (BUG(ACCUMULATOR_STARTS_AT_ONE)) value += 1;
        store(out, i, 0, value);
    }
}
