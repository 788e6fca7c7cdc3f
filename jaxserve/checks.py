"""What the checks of options, requests and settings files have in common."""

import numbers
import reprlib
from typing import Any, NoReturn


def is_integer(value: Any) -> bool:
    """NumPy's integers count. True and False do not, though Python takes them for 1 and 0."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """An integer or a float, which may be NaN or infinite."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def refuse(field: str, value: Any, wanted: str) -> NoReturn:
    raise ValueError(f"{field} must be {wanted}; got {reprlib.repr(value)}")
