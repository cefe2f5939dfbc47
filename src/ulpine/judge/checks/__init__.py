"""Each check is a function from the trace and the frozen precision to faults. None changes what it is given."""
