"""A live PyTorch program as a target of the judge.

`watch.py` sees every aten call, and `eager.py` judges each on its own operands. `regions.py` sees every call of a
compiled region, and `compiled.py` judges it against the calls that `recorder.py` finds in it. `journal.py` keeps what
they find.
"""
