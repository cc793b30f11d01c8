/* Softmax of each row.
 *
 *   -DBUG_NO_MAXIMUM  the row's maximum is not subtracted, so a large logit overflows
 */
#include <math.h>

void softmax(const float *x, float *out, int rows, int columns) {
    for (int i = 0; i < rows; i++, x += columns, out += columns) {
        float maximum = -INFINITY, total = 0;
        for (int j = 0; j < columns; j++) maximum = fmaxf(maximum, x[j]);
#ifdef BUG_NO_MAXIMUM
        maximum = 0;
#endif
        for (int j = 0; j < columns; j++) total += out[j] = expf(x[j] - maximum);
        for (int j = 0; j < columns; j++) out[j] /= total;
    }
}
