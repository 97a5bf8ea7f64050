"""Report inputs from a live cluster."""
