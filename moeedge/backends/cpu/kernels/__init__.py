"""The CPU kernels. They take shapes as arguments, so one compiled set serves every model.

A token's arithmetic never depends on the tokens beside it, nor on the number of threads.

Reading a record's field emits a load, so the kernels read fields into locals before their inner loops.
"""
