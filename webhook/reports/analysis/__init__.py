"""Findings that several commands share."""
