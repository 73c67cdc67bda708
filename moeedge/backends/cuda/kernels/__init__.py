"""The GPU kernels. Only building a bundle imports them: a device runs their cubins.

They use no inline assembly and follow no loaded pointer, so Triton's interpreter runs them as they are.
No float is ever summed by atomics, so results repeat.
"""
