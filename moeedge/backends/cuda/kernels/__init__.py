"""The GPU kernels. Only building a bundle imports them: a device runs their cubins.

They follow no loaded pointer, and only overlap.py has inline assembly, so Triton's interpreter runs them.
No float is ever summed by atomics, so results repeat.
"""
