"""Input tensors: seeded generators, literal values, and the patterns of Tensile and TOSA.

A new `init` goes in `generators.GENERATORS`.
"""
