"""A few rows on a CPU: unpack and multiply in one loop.

XLA never fuses unpacking into a dot, but it does vectorize an elementwise expression. So each block
of codes is unrolled in Python into one partial sum, and the partial sums are added afterwards.
"""
