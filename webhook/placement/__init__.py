"""Pod placement: the node index, capacity, skew, deletion costs and moves. Nothing in this package does I/O."""
