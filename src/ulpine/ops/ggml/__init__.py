"""Records of ggml's operators. Every tensor has four axes, in NumPy's order: ggml's `ne` reversed."""
