"""Turns a config and its pipeline into cases, with no pod."""
