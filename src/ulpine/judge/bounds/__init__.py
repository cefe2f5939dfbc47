"""Bounds: of one node by its record, of many by Monte Carlo, and the cheap screen that spares most of those."""
