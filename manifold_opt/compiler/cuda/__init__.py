"""The program as CUDA C, built by NVRTC: one kernel for the whole solve, or a graph of kernels.

passes -> lowering (phases) -> kernel_plan or graph_plan (source) -> driver -> a run

A phase is one loop nest or one template, printed for a team of threads. Both plans are made of the
same phases, and need no GPU. choice.py picks between them, and lists the fallbacks.
"""
