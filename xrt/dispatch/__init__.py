"""Runs one op at a time, on the host or on devices, from one table of kernels."""
