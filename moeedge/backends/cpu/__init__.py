"""The CPU back end: kernels written in Python, compiled by LLVM, and run by a team of threads."""
