"""llama.cpp and ggml as a target. `examine.py` has the order of work; the first four files below run in the worker.

binding.py  the user's libggml     llama.py   its libllama     tracer.py  the callback     worker.py  the requests
"""
