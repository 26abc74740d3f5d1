"""Compares two sets of stored runs, or the sides of an `xrt ab` run. docs/comparison.md gives the rules."""
