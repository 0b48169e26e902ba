"""Apps that are given as objects, as in a notebook, and so cannot be imported by a client process.

`packed` carries one to those processes. `digest` tells if it is the one that a run began with,
and `sources` finds the user's own modules that it depends on. `randomness` has its data made alike
in every process.
"""
