"""Kubernetes objects as partial structs, with their quantities, selectors and API defaults."""
