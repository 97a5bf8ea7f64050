"""The `audit` report: dry runs of every workload, and drift of running pods."""
