"""What every CPU kernel uses: the SIMD types, compiling and caching, threads and memory."""
