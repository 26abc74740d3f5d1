"""Targets for the `function` stage, written as a user would."""
