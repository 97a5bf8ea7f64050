"""The click commands. Each parses its options, builds a report, calls a renderer and sets the exit status."""
