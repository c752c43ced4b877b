"""A program as loop nests over arrays, which the CPU's and CUDA's renderers both print.

lower (steps on arrays) -> fuse (groups) -> nests -> a renderer -> allocation (one workspace)

A target takes part through its subclass of `Schedule`, which lays arrays out and adds its own
templates for products, gathers and factorisations.
"""
