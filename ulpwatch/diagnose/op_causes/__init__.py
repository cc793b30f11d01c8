"""Causes that are found by recomputing the op, with some mistake, on a slice of its inputs.

Add a mistake to the `hypotheses` of the op's family: `dots`, `norms`, `attention` or `rope`. A new family is
listed in `families`. `variants` tries other parameters for every op, and `precision` narrower arithmetic.
"""
