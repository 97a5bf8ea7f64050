"""The rules that mutate pods. Each has a `mutate` step, and some have a `validate` step for the final pod."""
