"""Records of PyTorch's aten operators.

A few primitives have rules, which are NumPy over terms. Every other operator is a formula over those: one of Ulpine's,
one of PyTorch's decompositions, or the user's. `interpreter.py` runs a formula without running any kernel of PyTorch.
"""
