"""`make gpu`: real GPU kernels under `auto`, or their stand-ins on a CPU. See docs/guides/gpu.md."""
