// -DBUG_SHORT_SUM leaves the last element out of the sum.
#include <algorithm>
#include <numeric>

#include "rows.h"

float row_max(const float *x, int n) { return *std::max_element(x, x + n); }

float row_sum(const float *x, int n) {
#ifdef BUG_SHORT_SUM
    n--;
#endif
    return std::accumulate(x, x + n, 0.0f);
}
