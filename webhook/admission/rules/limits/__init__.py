"""The rule that defaults and validates container resources."""
