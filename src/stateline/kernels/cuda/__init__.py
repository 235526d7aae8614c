"""Kernels in CUDA C++, for what needs a say in which thread holds which value.

NVRTC, which comes with torch, compiles them at first use. They belong to the Triton backend.
"""
