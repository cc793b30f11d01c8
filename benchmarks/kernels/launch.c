/* The entry point, and the bugs in the state that a kernel inherits. */
#include <fenv.h>

#include "launch.h"

struct launch run;

typedef void kernel(const element *, const element *, const element *, element *);

void launch(const struct launch *options, kernel *body, const element *a, const element *b, const element *c,
            element *out) {
    run = *options;
    if (BUG(MODE_LEFT_TOWARD_ZERO)) fesetround(FE_TOWARDZERO);
    if (BUG(MODE_LEFT_UPWARD)) fesetround(FE_UPWARD);
    body(a, b, c, out);
    fesetround(FE_TONEAREST);
}
