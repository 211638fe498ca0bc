"""The simulator made of fused CUDA kernels, written in Triton."""
