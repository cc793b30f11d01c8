/* A batched column-major GEMM with an epilogue: D = leaky_relu(alpha A B + beta C + bias).
 *
 * Each of these flags puts in a bug that people really make:
 *   -DBUG_LATE_BIAS    the bias is added after the activation
 *   -DBUG_IGNORES_LDC  C is read as if its columns had no padding
 *   -DBUG_READS_C      C is read even when beta is 0
 */

static float epilogue(float x, float bias, float slope) {
#ifdef BUG_LATE_BIAS
    return (x > 0 ? x : slope * x) + bias;
#else
    x += bias;
    return x > 0 ? x : slope * x;
#endif
}

static float kept(float beta, const float *c) {
#ifndef BUG_READS_C
    if (beta == 0) return 0;
#endif
    return beta * *c;
}

void sgemm(int batches, int m, int n, int k, float alpha,
           const float *a, int lda, int stride_a,
           const float *b, int ldb, int stride_b, float beta,
           const float *c, int ldc, int stride_c,
           float *d, int ldd, int stride_d, const float *bias, float slope) {
#ifdef BUG_IGNORES_LDC
    ldc = m;
#endif
    for (; batches > 0; batches--, a += stride_a, b += stride_b, c += stride_c, d += stride_d)
        for (int j = 0; j < n; j++)
            for (int i = 0; i < m; i++) {
                float sum = 0;
                for (int l = 0; l < k; l++) sum += a[i + l * lda] * b[l + j * ldb];
                d[i + j * ldd] = epilogue(alpha * sum + kept(beta, c + i + j * ldc), bias[i], slope);
            }
}
