"""A program as loop nests over arrays, which the CPU and the CUDA renderers both print."""
