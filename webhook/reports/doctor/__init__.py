"""The `doctor` report: checks of an installation."""
