// Multiplies 16-bit matrices on the tensor cores, and gives float32. Each block is one warp, and computes
// one tile of the output. With BUG_DROPPED_TILE, the last tile along K is left out if it is partial.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda;

#ifdef ULPWATCH_BFLOAT16
typedef __nv_bfloat16 element;
#else
typedef __half element;
#endif

constexpr int TILE = 16;

// wmma reads whole, aligned tiles, so each is first copied to shared memory and padded with zeros.
__device__ void stage(element *tile, const element *matrix, int top, int left, int rows, int columns) {
    for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
        int row = top + i / TILE, column = left + i % TILE;
        tile[i] = row < rows && column < columns ? matrix[(size_t)row * columns + column] : element(0.0f);
    }
}

__global__ void wmma_gemm(const element *a, const element *b, float *out, int M, int N, int K) {
    __shared__ __align__(32) element a_tile[TILE * TILE];
    __shared__ __align__(32) element b_tile[TILE * TILE];
    __shared__ __align__(32) float out_tile[TILE * TILE];
    wmma::fragment<wmma::matrix_a, TILE, TILE, TILE, element, wmma::row_major> a_part;
    wmma::fragment<wmma::matrix_b, TILE, TILE, TILE, element, wmma::row_major> b_part;
    wmma::fragment<wmma::accumulator, TILE, TILE, TILE, float> sum;
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, end = K;
#ifdef BUG_DROPPED_TILE
    end -= K % TILE;
#endif
    wmma::fill_fragment(sum, 0.0f);
    for (int k = 0; k < end; k += TILE) {
        stage(a_tile, a, top, k, M, K);
        stage(b_tile, b, k, left, K, N);
        __syncthreads();
        wmma::load_matrix_sync(a_part, a_tile, TILE);
        wmma::load_matrix_sync(b_part, b_tile, TILE);
        wmma::mma_sync(sum, a_part, b_part, sum);
        __syncthreads();
    }
    wmma::store_matrix_sync(out_tile, sum, TILE, wmma::mem_row_major);
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
        int row = top + i / TILE, column = left + i % TILE;
        if (row < M && column < N) out[(size_t)row * N + column] = out_tile[i];
    }
}
