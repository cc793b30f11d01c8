"""Correct and faulty kernels in quantised formats and on GPU matrix units. Start at `trial.py`."""
