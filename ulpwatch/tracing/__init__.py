"""Follows a NumPy or PyTorch function step by step, to derive its reference and its tolerance.

The function is called many times, on tensors that compute in float64 but remember the dtype that they stand
for. Each operation becomes a `Step`, and a `Run` decides its result: exact, with rounding noise, or mutated.

- `steps`: the vocabulary, and the exact run.
- `numpy_tensors` and `torch_tensors` turn each framework's operations into steps. `torch_ops` says which kind
  of step an ATen op is, and is where support for another op goes.
- `noise`: a run that errs as a correct kernel may. `changes` and `machine_code` add the noise, and `products`
  saves it work.
- `on_device`: which ops are safe on a GPU.
- `ties`: the other outcomes of a choice that such noise could change.
- `estimate`: the tolerance that many noisy runs give.
- `function`: a function with its inputs, which makes those runs.
"""
