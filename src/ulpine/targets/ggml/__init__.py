"""llama.cpp and ggml as a target. `examine.py` has the order of work.

In the worker:  launch, worker, binding (libggml), llama (libllama), tracer (the callback)
Running:        file, runtime, capture, runs, replay
Judging:        recording, screen, precision, proofs, verdicts; dataflow, fusions, float64
Reporting:      findings, repro, summary, answers
"""
