"""What makes the embedded engine fast on CUDA. Importing `attention` or `cache` needs Triton.

On a GPU, a decoding step is limited by reading the KV cache and by launching some two thousand
small kernels. So `attention` reads the pages where they lie, `swaps` replaces runs of small kernels
by single ones, and `graphs` launches a whole step at once.
"""
