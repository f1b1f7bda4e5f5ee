"""Which models the members of a population follow, and whether a group could tell."""
