"""Back ends that keep a solve on its device: blocks of torch ops over fixed buffers.

blocks (optionally fused by inductor) -> launches (CUDA graphs, or the host) -> a ladder of them
"""
