"""Tensors as data: dtypes, rounding, layouts, files, and the blocks in which two tensors are compared.

A new float format goes in `dtypes.FORMATS`, and a new file format in `file_formats/`.
"""
