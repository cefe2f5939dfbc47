"""Probes of a WebGPU driver: small kernels that show what it does where WGSL leaves a choice, and where it does not."""
