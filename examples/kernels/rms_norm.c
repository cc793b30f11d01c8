/* RMSNorm of each row, stored four lanes at a time as a SIMD kernel would.
 *
 *   -DBUG_PAST_THE_END  the last group of lanes is stored whole. The next row overwrites each spill,
 *                       so every value is right and only the last row's spill remains.
 */
#include <math.h>

#define LANES 4

void rms_norm(const float *x, const float *weight, float *out, int rows, int columns, float eps) {
    for (int i = 0; i < rows; i++, x += columns, out += columns) {
        float squares = 0;
        for (int j = 0; j < columns; j++) squares += x[j] * x[j];
        float scale = 1 / sqrtf(squares / columns + eps);
        for (int j = 0; j < columns; j += LANES) {
            float lanes[LANES] = {0};
            int live = columns - j < LANES ? columns - j : LANES;
            for (int lane = 0; lane < live; lane++) lanes[lane] = x[j + lane] * scale * weight[j + lane];
#ifdef BUG_PAST_THE_END
            live = LANES;
#endif
            for (int lane = 0; lane < live; lane++) out[j + lane] = lanes[lane];
        }
    }
}
