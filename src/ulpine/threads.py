"""How many threads share a job."""

import os

CORES = min(os.cpu_count() or 1, 16)  # beyond that, NumPy's threads wait for the interpreter and for memory
