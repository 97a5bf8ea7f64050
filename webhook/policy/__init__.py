"""The config model, and its resolution to a policy for each namespace."""
