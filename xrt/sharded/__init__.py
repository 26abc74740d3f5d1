"""Runs a sharded function, ours or the user's, and verifies every shard where it lives."""
