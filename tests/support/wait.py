"""Polls until a condition holds."""

from webhook.sandbox.processes import wait_for


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first truthy result. Raise `SandboxError` after `timeout` seconds.

    The caches of the API server and of Podwright are eventually consistent, so most effects must be polled for.
    """
    return wait_for(f"the condition in line {condition.__code__.co_firstlineno}", condition, timeout)
