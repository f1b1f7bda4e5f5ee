"""Users' tables, as designs and data."""
