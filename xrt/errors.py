"""The errors that reach users as plain messages."""


class InputError(Exception):
    """The user asked for something that cannot be done as given. Commands exit with 2."""


class StoreError(Exception):
    """A run under way could not be written to, or a bucket stopped answering. Commands exit with 3."""

    # Of the run that it ended, which may not be there to ask.
    out: str | None = None
    platform: str | None = None


class SupersededError(StoreError):
    """A newer driver is writing the run, so this one must not."""
