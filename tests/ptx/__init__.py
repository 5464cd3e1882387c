"""An interpreter of PTX, which runs the compiled kernels on a CPU. See docs/testing.md."""
