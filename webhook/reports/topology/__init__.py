"""The `topology` report: replica distribution and simulated outages."""
