"""Kubeconfig loading, credentials and proxies."""
