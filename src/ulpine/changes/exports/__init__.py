"""An export held to the PyTorch module that it was made of. All of this imports PyTorch."""
