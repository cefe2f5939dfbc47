"""Honest arithmetic that can exceed a bound: one hypothesis to a file.

Widening every bound for them would hide small faults in every model. Instead a hypothesis makes a `Claim`: the error
must lie within the bound of the arithmetic that it assumes, and must do on probes what that arithmetic would do.
"""
