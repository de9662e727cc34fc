"""The exception for invalid input, and range checks that raise it."""


class AngerError(ValueError):
    """Invalid input or settings. Commands print the message without a traceback."""


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise `AngerError` unless `value` is an integer in `[minimum, maximum]`."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise AngerError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")


def check_number(name: str, value: object, minimum: float, maximum: float) -> None:
    """Raise `AngerError` unless `value` is a number in `[minimum, maximum]`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not minimum <= value <= maximum:  # type: ignore[operator]
        raise AngerError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}")
