"""Distributions of one whole data set."""
