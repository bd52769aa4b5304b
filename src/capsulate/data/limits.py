"""What the package accepts, checked before the work that would run out of time or memory."""

from capsulate.errors import CapsulateError

MAX_PIXELS = 120_000_000
MAX_SIDE = 4096
MAX_BYTES = 8 * 2**30


def check_memory(needed: int, subject: str, remedy: str) -> None:
    if needed > MAX_BYTES:
        raise CapsulateError(
            f"{subject} would take {needed / 2**30:.1f} GiB of memory, and the limit is {MAX_BYTES / 2**30:g} GiB. "
            + remedy
        )


def check_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise CapsulateError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise CapsulateError(f"{name} must be {' or '.join(map(str, choices))}, not {value!r}.")


def check_fraction(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise CapsulateError(f"{name} must be a fraction from 0 to below 1, such as 0.1, not {value!r}.")
