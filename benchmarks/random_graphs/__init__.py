"""The judge out of sample: seeded random graphs, on healthy backends and with planted faults.

models      draws a graph, from the layers in `blocks`
precisions  says which backends run it, and in which form; `emulator` and `kernels` stand in for devices
faults      draws a fault, which `planted` puts into a backend
trials      runs one check and classes its outcome
scores      sums the outcomes up
"""
