"""Settings that save a process time and change none of its results. Where they are unknown, they are ignored."""

THRIFT = {
    # BLAS threads would spin for 0.1 s after NumPy is imported and after each product. This makes it 2²⁰ cycles.
    "OPENBLAS_THREAD_TIMEOUT": "20",
    # A runtime's tensors get large pages. Faulting them in by 4 KB takes longer than running the model.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
