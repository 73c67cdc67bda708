"""The GPU kernels. Only the build imports them, because a device runs their cubins.

They never add floats with atomics, and the compiler may not fuse their arithmetic. So their results repeat
exactly, and a sum whose order is written out has the same value in every kernel that uses it.
"""
