"""Vector types and operations for kernels, with a module for each layout of the numbers.

`lanes` has one fit in each lane, and `stacked` one matrix of a stack. `padded` and `rows` spread
one fit's vectors over the lanes. Plain arrays of any layout are the matter of `linalg`.
"""
