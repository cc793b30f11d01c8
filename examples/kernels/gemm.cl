// A tiled matrix product. With BUG_NO_ROW_CHECK, the work-items below the last row store too.
#define TILE 8

kernel void gemm(global const float *a, global const float *b, global float *out, int M, int N, int K, int ld) {
    local float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int column = get_global_id(0), row = get_global_id(1);
    int x = get_local_id(0), y = get_local_id(1);
    float sum = 0;
    for (int first = 0; first < K; first += TILE) {
        a_tile[y][x] = row < M && first + x < K ? a[row * K + first + x] : 0;
        b_tile[y][x] = column < N && first + y < K ? b[(first + y) * N + column] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) sum += a_tile[y][k] * b_tile[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
#ifndef BUG_NO_ROW_CHECK
    if (row >= M) return;
#endif
    if (column < N) out[row * ld + column] = sum;
}
