"""Float8's casts, layers, wire, moments and convergence."""
