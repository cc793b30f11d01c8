"""A PyTorch tensor that acts as a NumPy array, so that one reference, error model and scan serve a GPU too.

- `storage`: how each dtype is held and converted.
- `ufuncs`: NumPy's element-wise functions and reductions, in PyTorch.
- `array`: `DeviceArray`, with its indexing and its methods.
- `functions`: NumPy's other functions.

Only what the library's formulas use is there. Anything else raises, and the check is then made on the CPU.
"""

from ulpwatch.tensors.device import functions as functions
from ulpwatch.tensors.device.array import DeviceArray as DeviceArray
