"""Kubernetes quantities, held exactly as whole numbers of nano-units."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from sidestep.model.errors import SidestepError

ONE = 10**9

_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]?))"
)


class QuantityError(SidestepError):
    pass


@lru_cache(maxsize=4096)
def parse_quantity(value: str | float) -> int:
    match = _QUANTITY.fullmatch(str(value))
    if not match:
        raise QuantityError(f"{str(value)[:40]!r} is not a quantity such as 500m, 2 or 1.5Gi")
    number, exponent, suffix = match.groups()
    if suffix in _BINARY:
        return math.ceil(Fraction(number) * (ONE << _BINARY[suffix]))
    return math.ceil(
        Fraction(number) * Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix]) * ONE
    )


def format_quantity(amount: int, resource: str = "") -> str:
    """An exact quantity; sizes in bytes get a binary suffix where one divides them."""
    if amount and any(word in resource for word in ("memory", "storage", "hugepages")):
        for suffix, bits in reversed(_BINARY.items()):
            if amount % (ONE << bits) == 0:
                return f"{amount // (ONE << bits)}{suffix}"
    suffix = next(s for s in ("", "m", "u", "n") if amount % 10 ** (9 + _DECIMAL[s]) == 0)
    return f"{amount // 10 ** (9 + _DECIMAL[suffix])}{suffix}"
