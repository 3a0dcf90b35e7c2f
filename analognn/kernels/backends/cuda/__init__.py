"""The Triton back end: the same loops as CUDA kernels. Given CPU tensors, it runs them in Triton's interpreter."""
