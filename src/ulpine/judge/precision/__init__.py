"""Which arithmetic each node was proved to use."""
