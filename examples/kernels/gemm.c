/* A tiled matrix product, out = a b, with rows `ldo` elements apart in the output.
 *
 * Each of these flags puts in a bug that people really make:
 *   -DBUG_TAIL_TILE         the last partial tile of columns misses the last partial tile of k
 *   -DBUG_HALF_ACCUMULATOR  the running sum is kept in half precision
 *   -DBUG_FULL_TILE_STORE   partial tiles are stored whole, past the end of each row
 */
#include <math.h>

#define TILE 16

static int min(int a, int b) { return a < b ? a : b; }

static float accumulate(float sum, float term) {
#ifdef BUG_HALF_ACCUMULATOR
    int exponent;
    float fraction = frexpf(sum + term, &exponent);
    return ldexpf(rintf(ldexpf(fraction, 11)), exponent - 11);
#else
    return sum + term;
#endif
}

static void tile(const float *a, const float *b, float *out, int rows, int columns, int N, int K, int ldo) {
    float sums[TILE][TILE] = {{0}};
    int depth = K;
#ifdef BUG_TAIL_TILE
    if (columns < TILE) depth = K / TILE * TILE;
#endif
    for (int k0 = 0; k0 < depth; k0 += TILE)
        for (int i = 0; i < rows; i++)
            for (int k = k0; k < min(k0 + TILE, depth); k++)
                for (int j = 0; j < columns; j++)
                    sums[i][j] = accumulate(sums[i][j], a[i * K + k] * b[k * N + j]);
#ifdef BUG_FULL_TILE_STORE
    columns = TILE;
#endif
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++)
            out[i * ldo + j] = sums[i][j];
}

void gemm(const float *a, const float *b, float *out, int M, int N, int K, int ldo) {
    for (int i = 0; i < M; i += TILE)
        for (int j = 0; j < N; j += TILE)
            tile(a + i * K, b + j, out + i * ldo + j, min(TILE, M - i), min(TILE, N - j), N, K, ldo);
}
