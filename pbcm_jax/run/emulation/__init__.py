"""Models that are only simulators: learning their probabilities, and checking them."""
