"""Integrals over a model's parameters, and Jeffreys' prior."""
