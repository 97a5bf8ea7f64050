"""Report inputs from manifest files. Never imports `cluster`."""
