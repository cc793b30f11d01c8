"""How much rounding error a correct kernel may have. The `auto` rule turns it into a tolerance.

Read in this order:

- `hardware`: the GPUs that are modelled. `matrix_units` has their arithmetic, bit for bit.
- `precision`: the arithmetic that a kernel declares, and what one operation in it can lose.
- `budget`: an error estimate, split by source, and the vocabulary of this package.
- `primitives`: the error of one element-wise function.
- `sums` and `products`: the budgets of sums and of matrix products, whose order of addition is unknown.
- `truncation`: what a matrix unit loses in a product, without simulating it.
- `spread`: tests of many errors together, with limits that come from samples.

Each op in `ulpwatch.ops` combines these pieces in closed form, and `ulpwatch.tracing` carries them through
any function. A new GPU goes in `hardware`, a new declaration in `precision`, and a new source of error in
`budget.SYSTEMATIC_SHARES`.
"""
