"""The rule that injects topology spread constraints."""
