#pragma once

#ifdef __cplusplus
extern "C" {
#endif

float row_max(const float *x, int n);
float row_sum(const float *x, int n);
void softmax(const float *x, float *out, int rows, int n);

#ifdef __cplusplus
}
#endif
