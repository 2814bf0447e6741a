"""Accepted length, live and replayed, and the report."""
