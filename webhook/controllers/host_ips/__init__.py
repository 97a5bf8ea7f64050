"""`hosts.ips`: allocation and garbage collection of host port reservations."""
