"""Drawing parameters and data, and fitting every model to them."""
