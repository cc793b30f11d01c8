/* What the kernels share. The build defines the dtype, and a number for each METHOD_* and BUG_* name. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define TILE 16
#define LANES 8
#define SPLITS 4
#define MAX_TERMS 8192
#define LOG2_E 1.44269504f

#if defined(FLOAT16)
typedef _Float16 element;
#define SMALLEST_NORMAL 0x1p-14f
#elif defined(BFLOAT16)
typedef uint16_t element;
#define SMALLEST_NORMAL 0x1p-126f
#else
typedef float element;
#define SMALLEST_NORMAL 0x1p-126f
#endif

struct launch {
    int method, bug;
    int rows, columns; /* of the output, folded to a matrix */
    int terms;         /* the length of a sum, or of a row before padding */
    int position;      /* a random number that places a fault */
    int heads, causal, tanh, left;
    float eps;
};

extern struct launch run;

#define METHOD(name) (run.method == METHOD_##name)
#define BUG(name) (run.bug == BUG_##name)

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int whole_tiles(int n) { return n / TILE * TILE; }
static inline int edge_column(int j) { return j >= whole_tiles(run.columns); }
static inline int edge_row(int i) { return i >= whole_tiles(run.rows); }

/* The first tile of each axis is spared, so that a stale read has a previous tile to read. */
static inline int unlucky_rows(int i) { return i / TILE == 1 + run.position % (run.rows / TILE - 1); }
static inline int unlucky_tile(int i, int j) {
    return unlucky_rows(i) && j / TILE == 1 + run.position / 7 % (run.columns / TILE - 1);
}

/* Up to five scattered elements lose a race. */
static inline int unlucky_element(int i, int j) {
    uint32_t state = run.position;
    for (int n = 0; n < 2 + run.position % 4; n++) {
        state = state * 1664525u + 1013904223u;
        if ((int)((state >> 8) % (run.rows * run.columns)) == i * run.columns + j) return 1;
    }
    return 0;
}

/* memory.c */
float to_half(float x);
float to_bfloat(float x);
float to_tf32(float x);
float to_element(float x);
float load(const element *x, int index);
void load_row(float *row, const element *x, int first, int stride, int n);
void store(element *out, int i, int j, float value);

/* reduce.c */
float dot(const float *a, const float *b, int n);
float total(const float *x, int n);
