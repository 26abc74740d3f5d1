"""What the runtime refuses. Raw execution would crash on these, or give wrong numbers."""

from xrt.errors import InputError


class ArgumentError(InputError, ValueError):
    """An argument of the wrong count, shape, dtype, sharding or length."""


class HandleError(ArgumentError):
    """A handle that is deleted, donated or unfilled, or that belongs to another client."""


class ProgramError(ArgumentError):
    """A program or a serialised executable that cannot be read, compiled or run safely."""
