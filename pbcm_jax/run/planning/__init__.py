"""Choosing a design and a sample size."""
