"""Choices with their response times: the diffusion model, and races of accumulators."""
