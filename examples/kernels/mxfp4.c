/* MXFP4: two e2m1 values to a byte, the first in the low nibble, and one e8m0 scale for every 32 along K.
 *
 * Each of these flags puts in a bug that people really make:
 *   -DBUG_HIGH_NIBBLE_FIRST  the product reads the two values of a byte in the wrong order
 *   -DBUG_WHOLE_BLOCKS       the product leaves out the last block if it is partial
 *   -DBUG_TRUNCATE           the quantiser rounds toward zero
 */
#include <math.h>
#include <stdint.h>

#define BLOCK 32

static const float SIZES[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};

static float decode(const uint8_t *row, int k) {
#ifdef BUG_HIGH_NIBBLE_FIRST
    k ^= 1;
#endif
    int code = row[k / 2] >> 4 * (k % 2);
    return code & 8 ? -SIZES[code & 7] : SIZES[code & 7];
}

static int encode(float value) {
    int code = 0;
#ifdef BUG_TRUNCATE
    while (code < 7 && fabsf(value) >= SIZES[code + 1]) code++;
#else
    while (code < 7 && fabsf(value) > (SIZES[code] + SIZES[code + 1]) / 2) code++;
#endif
    return value < 0 ? code | 8 : code;
}

/* out = a b. Each column of b is contiguous, and so are its scales. K is even. */
void mxfp4_gemm(const float *a, const uint8_t *b, const uint8_t *b_scale, float *out, int M, int N, int K) {
    int blocks = (K + BLOCK - 1) / BLOCK, used = blocks;
#ifdef BUG_WHOLE_BLOCKS
    used = K / BLOCK;
#endif
    for (int i = 0; i < M; i++)
        for (int j = 0; j < N; j++) {
            float total = 0;
            for (int block = 0; block < used; block++) {
                float sum = 0;
                for (int k = block * BLOCK; k < K && k < (block + 1) * BLOCK; k++)
                    sum += a[i * K + k] * decode(b + j * (K / 2), k);
                total += ldexpf(sum, b_scale[j * blocks + block] - 127);
            }
            out[i * N + j] = total;
        }
}

/* The OCP recipe: a block's scale is the power of two below its largest magnitude, over 4. K is even. */
void mxfp4_quantize(const float *x, uint8_t *out, uint8_t *scale, int M, int K) {
    for (int i = 0; i < M; i++)
        for (int first = 0; first < K; first += BLOCK) {
            int end = first + BLOCK < K ? first + BLOCK : K;
            const float *row = x + i * K;
            float largest = 0x1p-125f;
            for (int k = first; k < end; k++) largest = fmaxf(largest, fabsf(row[k]));
            int exponent = ilogbf(largest) - 2;
            *scale++ = exponent + 127;
            for (int k = first; k < end; k += 2)
                *out++ = encode(ldexpf(row[k], -exponent)) | encode(ldexpf(row[k + 1], -exponent)) << 4;
        }
}
