"""The package's version, which saved results record."""

__version__ = "0.6.0"
