"""What a tool did to a model: pair the tensors, locate a changed function, rank lossy layers, repair."""
