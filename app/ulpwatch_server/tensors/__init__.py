"""The routes that upload and download tensors. The `storage` package keeps the files."""
