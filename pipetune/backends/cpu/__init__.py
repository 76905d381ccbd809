"""The back end for CPUs, on NumPy and kernels that LLVM compiles."""
