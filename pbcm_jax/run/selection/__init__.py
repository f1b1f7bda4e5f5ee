"""Complexity, evidence and their table."""
