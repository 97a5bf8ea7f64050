"""Renderers of reports. No click commands and no cluster access."""
