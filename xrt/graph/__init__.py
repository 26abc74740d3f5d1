"""Runs a function of which only parts can run on devices: trace, collect, partition, plan, execute."""
