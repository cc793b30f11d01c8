#include <math.h>

#include "rows.h"

void softmax(const float *x, float *out, int rows, int n) {
    for (; rows > 0; rows--, x += n, out += n) {
        float top = row_max(x, n);
        for (int i = 0; i < n; i++) out[i] = expf(x[i] - top);
        float sum = row_sum(out, n);
        for (int i = 0; i < n; i++) out[i] /= sum;
    }
}
