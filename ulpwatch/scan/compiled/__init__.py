"""The scan as machine code, generated with LLVM. Property tests hold it equal to `numpy_scan`.

To speed up another rule, add its judge to `rules.JUDGES` and name it in the rule's `compiled_form`.
"""
