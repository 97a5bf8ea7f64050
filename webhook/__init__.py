"""Podwright, a scheduling admission webhook for Kubernetes."""
