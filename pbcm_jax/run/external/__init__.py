"""Models that are not JAX: their simulations and fits, as jobs for joblib."""
