"""The `init` report: an initial config for a cluster."""
