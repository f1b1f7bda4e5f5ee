"""Step rules for a local descent."""
