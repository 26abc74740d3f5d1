"""Plain-JAX models for the workload stages, and their weights."""
