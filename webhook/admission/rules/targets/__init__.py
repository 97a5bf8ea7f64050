"""Selects the domains that a new pod should prefer, from its workload's pods. No replica holds state for this."""
