"""What a config may come to. Each is checked before anything is expanded."""

from xrt.errors import InputError

MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 250_000
MAX_INTERPOLATED = 10_000
MAX_CASES = 100_000


def check_case_count(key: str, count: int) -> None:
    if count > MAX_CASES:
        amount = f"{count:,}" if count < 10**18 else "over 10^18"
        raise InputError(f"{key}: {amount} cases are more than the limit of {MAX_CASES:,}")
