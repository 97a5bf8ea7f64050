"""The webhook server: routes, TLS, metrics and lifecycle."""
