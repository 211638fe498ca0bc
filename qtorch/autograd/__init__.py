"""Makes a simulator differentiable by torch, to any order and under every transform."""
