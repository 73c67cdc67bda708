"""The GPU kernels. Only the build imports them, because a device runs their cubins.

They never follow a pointer that they loaded, and only hardware.py has inline assembly, so Triton's
interpreter can run them. They never add floats with atomics, so their results repeat exactly.
"""
