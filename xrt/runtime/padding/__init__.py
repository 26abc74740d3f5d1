"""Runs a function on padded arrays so that it gives its answer for their true length."""
