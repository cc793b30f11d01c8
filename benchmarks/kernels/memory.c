/* Conversions, loads and stores, with the bugs that any kernel's prologue or epilogue can have. */
#include "launch.h"

static uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Rounds to nearest even, leaving the low `dropped` bits zero. */
static float shorten(float x, int dropped) {
    uint32_t bits = bits_of(x), mask = (1u << dropped) - 1;
    return isnan(x) ? NAN : from_bits((bits + mask / 2 + (bits >> dropped & 1)) & ~mask);
}

float to_half(float x) { return (_Float16)x; }
float to_bfloat(float x) { return shorten(x, 16); }
float to_tf32(float x) { return shorten(x, 13); }

#ifdef BFLOAT16
#define DROPPED_BITS 0xFFFFu
static element narrow(float x) { return bits_of(to_bfloat(x)) >> 16; }
static float widen(element x) { return from_bits((uint32_t)x << 16); }
#else
#define DROPPED_BITS (sizeof(element) == 2 ? 0x1FFFu : 0)
static element narrow(float x) { return x; }
static float widen(element x) { return x; }
#endif

float to_element(float x) { return widen(narrow(x)); }

static float flush(float x) { return fabsf(x) < SMALLEST_NORMAL ? copysignf(0, x) : x; }
static float clamp(float x, float limit) { return fmaxf(-limit, fminf(x, limit)); }

float load(const element *x, int index) {
    float value = widen(x[index]);
    if (BUG(FLUSHED_INPUTS)) return flush(value);
    if (BUG(TF32_OPERANDS)) return to_tf32(value);
    if (BUG(TRUNCATED_TF32_OPERANDS)) return from_bits(bits_of(value) & ~0x1FFFu);
    if (BUG(BFLOAT_OPERANDS)) return to_bfloat(value);
    return value;
}

void load_row(float *row, const element *x, int first, int stride, int n) {
    for (int k = 0; k < n; k++) row[k] = load(x, first + k * stride);
}

static int masked_off(int i, int j) {
    if (BUG(GRID_ROUNDS_COLUMNS_DOWN)) return edge_column(j);
    if (BUG(GRID_ROUNDS_ROWS_DOWN)) return edge_row(i);
    if (BUG(LAST_ELEMENT_SKIPPED)) return i == run.rows - 1 && j == run.columns - 1;
    if (BUG(GRID_STRIDE_DOUBLED)) return i % 2;
    return 0;
}

static int address(int i, int j) {
    int within_whole_tiles = !edge_row(i) && !edge_column(j);
    if (BUG(COLUMN_MAJOR_STORE)) return j * run.rows + i;
    if (BUG(FRAGMENT_TRANSPOSED) && within_whole_tiles)
        return (whole_tiles(i) + j % TILE) * run.columns + whole_tiles(j) + i % TILE;
    if (BUG(RING_COLUMN_OFF_BY_ONE)) return i * run.columns + (j + 1) % run.columns;
    if (BUG(RING_ROW_OFF_BY_ONE)) return (i + 1) % run.rows * run.columns + j;
    if (BUG(PACKED_PAIR_SWAPPED) && (j ^ 1) < run.columns) return i * run.columns + (j ^ 1);
    return i * run.columns + j;
}

static float truncated(uint32_t bits) {
    /* With a constant mask, GCC 12 on x86-64 optimises the bfloat16 truncation away. */
    volatile uint32_t kept = ~DROPPED_BITS;
    return from_bits(bits & kept);
}

static float epilogue(float value) {
    if (BUG(FLUSHED_OUTPUTS)) return flush(value);
    if (BUG(CLAMPED_TO_HALF_RANGE)) return clamp(value, 65504);
    if (BUG(CLAMPED_TO_FLOAT8_RANGE)) return clamp(value, 448);
    if (BUG(RELU6_LIMIT_LEFT_ON)) return fminf(value, 6);
    if (BUG(DROPOUT_SCALE_LEFT_ON)) return value / 0.9f;
    if (BUG(QUANTISER_127_FOR_128)) return value * 128 / 127;
    if (BUG(ZERO_POINT_LEFT_ON)) return value + 0.5f;
    if (BUG(EPSILON_ADDED_TO_OUTPUT)) return value + 1e-5f;
    if (BUG(TRUNCATING_STORE)) return truncated(bits_of(value));
    if (BUG(STORE_ROUNDS_AWAY)) return truncated(bits_of(value) + DROPPED_BITS);
    if (BUG(STORE_ROUNDS_TIES_AWAY)) return truncated(bits_of(value) + DROPPED_BITS / 2 + 1);
    if (BUG(OUTPUT_STAGED_IN_HALF)) return to_half(value);
    return value;
}

void store(element *out, int i, int j, float value) {
    if (masked_off(i, j)) return;
    /* A staging buffer is cleared, partly filled, then copied out whole. */
    if (BUG(STAGING_MISSES_LAST_ROW) && i == run.rows - 1) value = 0;
    if (BUG(STAGING_MISSES_EDGE_COLUMNS) && edge_column(j)) value = 0;
    if (BUG(STAGING_CLEARED_LATE) && unlucky_tile(i, j)) value = 0;
    if (BUG(FLIPPED_BIT) && unlucky_element(i, j)) value = from_bits(bits_of(value) ^ 1u << 19);
    out[address(i, j)] = narrow(epilogue(value));
}
