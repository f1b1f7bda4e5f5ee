"""Choosing between models, and how often that choice is right."""
