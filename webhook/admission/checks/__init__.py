"""Checks that only validate or warn, and never mutate."""
