"""The errors that reach users as plain messages."""


class InputError(Exception):
    """The user asked for something that cannot be done as given. Commands exit with 2."""


class StoreError(Exception):
    """A run under way could not be written to. Commands exit with 3."""
