"""One reader for each file format.

To add a format, write a module here that lists a file's tensors as `base.TensorEntry` objects. Then name it
in `tensors/files.py`: in `Format`, `_detect_format` and `_list_entries`, and in `has_names` if it has names.
"""
