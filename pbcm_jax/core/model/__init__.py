"""A model, the spaces of its parameters, and its design and data as arrays."""
