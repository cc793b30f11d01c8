// Sums each row in one block, whose size is a power of two. With BUG_DROPPED_TAIL, only whole strides count.
#include <cuda_fp16.h>

#ifdef ULPWATCH_FLOAT16
typedef __half element;
#else
typedef float element;
#endif

__global__ void row_sum(const element *x, element *out, int N) {
    extern __shared__ float partial[];
    const element *row = x + (size_t)blockIdx.x * N;
#ifdef BUG_DROPPED_TAIL
    N -= N % blockDim.x;
#endif
    float sum = 0;
    for (int i = threadIdx.x; i < N; i += blockDim.x) sum += (float)row[i];
    partial[threadIdx.x] = sum;
    for (int width = blockDim.x / 2; width > 0; width /= 2) {
        __syncthreads();
        if (threadIdx.x < width) partial[threadIdx.x] += partial[threadIdx.x + width];
    }
    if (threadIdx.x == 0) out[blockIdx.x] = (element)partial[0];
}
