"""Computes admission decisions. All code in this package is synchronous and does no I/O."""
