"""The doctor on ggml: its own operators and block formats, with no model."""
