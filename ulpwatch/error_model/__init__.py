"""How much rounding error a correct kernel may have. The `auto` rule turns it into a tolerance.

Read in this order:

- `precision`: the arithmetic that a kernel declares, and what one operation in it can lose.
- `budget`: an error estimate, split by source, and the vocabulary of this package.
- `sums` and `products`: the budgets of sums and of matrix products, whose order of addition is unknown.

Each op in `ulpwatch.ops` builds its own budget from these pieces. A new property of the hardware goes in
`precision`, and a new source of error in `budget.SYSTEMATIC_SHARES`.
"""
