"""Builders of the Kubernetes objects that install Podwright."""
