"""Paths as users type them."""

from pathlib import Path

from xrt.errors import InputError


def user_path(text: str) -> Path:
    """Expands `~`, and refuses a path that the system could not even look for."""
    try:
        path = Path(text).expanduser()
        path.exists()
    except RuntimeError:
        raise InputError(f"{text} starts with the home of a user who does not exist") from None
    except OSError as error:
        raise InputError(f"cannot use {text}: {error.strerror}") from None
    return path
