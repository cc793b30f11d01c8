"""The scan as machine code, generated with LLVM. Property tests hold it equal to `numpy_scan`.

To speed up another rule, add its judge to `rules.JUDGES` and name it in the rule's `compiled_form`.
"""

from ulpwatch.tensors.dtypes import FORMATS

# The formats that `floats.py` decodes. It counts on whole bytes, a sign and a NaN.
COMPILED_FORMATS = {dtype: form for dtype, form in FORMATS.items() if form.has_nan and form.is_signed}
