"""The fused GPU back end: Triton kernels compiled ahead of time, and one CUDA graph for each token."""
