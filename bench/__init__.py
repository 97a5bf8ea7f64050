"""Benchmarks of Podwright and comparable tools. docs/performance.md describes the method and the results."""
