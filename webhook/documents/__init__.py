"""Reads and writes YAML and JSON documents, compatibly with kubectl."""
