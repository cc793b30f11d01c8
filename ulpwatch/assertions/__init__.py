"""Records and audits the assertions of NumPy, PyTorch and Triton. The pytest plugin is built on it.

`interception` sees each call, `operands` reads its tensors and tolerance, and `log` decides what to keep.
`audit` finds the weak tests, and `reports` judges what was kept. Only `operands` and `reports` import NumPy,
and only `reports` the rest of the library, so that a session pays for what it uses.
"""
