"""The base class of user-facing errors."""


class PodwrightError(Exception):
    """Invalid input or an unusable environment. The message is printed without a traceback."""
