// The backward pass of RMS normalisation. rms_norm_backward.py is its reference.
#include <math.h>

void rms_norm_backward(const float *x, const float *weight, const float *dy, float *dx, float *dweight,
                       int rows, int columns, float eps) {
    for (int j = 0; j < columns; j++) dweight[j] = 0;
    for (int i = 0; i < rows; i++, x += columns, dy += columns, dx += columns) {
        float squares = 0, projection = 0;
        for (int j = 0; j < columns; j++) {
            squares += x[j] * x[j];
            projection += dy[j] * weight[j] * x[j];
        }
        float scale = 1 / sqrtf(squares / columns + eps);
        projection *= scale * scale / columns;
#ifdef BUG_CONSTANT_SCALE
        // As if the scale did not depend on x.
        projection = 0;
#endif
        for (int j = 0; j < columns; j++) {
            dx[j] = scale * (dy[j] * weight[j] - x[j] * projection);
            dweight[j] += dy[j] * x[j] * scale;
        }
    }
}
