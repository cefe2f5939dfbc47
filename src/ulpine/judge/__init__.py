"""The judge: it rules on a trace of operations, whoever ran them. `pipeline.py` gives the order of its stages."""
