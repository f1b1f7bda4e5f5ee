"""The search for a best fit, and the derivatives of one."""
