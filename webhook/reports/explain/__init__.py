"""The `explain` report: what Podwright did to one pod or workload, and what it would do next."""
