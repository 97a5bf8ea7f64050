"""Kubernetes quantities as exact integers of thousandths, the precision that the API server stores."""

import re
from functools import lru_cache

from webhook.formatting import quote_text

# The types that a manifest may use for a quantity. The API server sends only strings.
RawQuantity = str | int | float | None

MAX_QUANTITY_LENGTH = 128
# The API server caps binary quantities here.
_MAX_BINARY_AMOUNT = (2**63 - 1) * 1000
# Far above any amount that the API server can compare. Saturating avoids computing a value such as `1e999999999`.
_MAX_DECIMAL_AMOUNT = 10**60
_MAX_EXPONENT = MAX_QUANTITY_LENGTH + 60

_POWERS_OF_1024 = {"Ki": 1, "Mi": 2, "Gi": 3, "Ti": 4, "Pi": 5, "Ei": 6}
_POWERS_OF_10 = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_DECIMAL_SUFFIXES = {power: suffix for suffix, power in _POWERS_OF_10.items()}
_QUANTITY_PATTERN = re.compile(r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:[eE]([+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE]?))")


class QuantityError(ValueError):
    pass


@lru_cache(maxsize=4096)
def parse_millis(text: str) -> int:
    """Return the quantity `text` in thousandths, rounded away from zero, or raise QuantityError.

    For example, `250m` is 250, `1Ki` is 1,024,000 and `1n` is 1.
    """
    if len(text) > MAX_QUANTITY_LENGTH:
        raise QuantityError(f"a quantity may have at most {MAX_QUANTITY_LENGTH} characters")
    trimmed = text.strip(" ")
    match = _QUANTITY_PATTERN.fullmatch(trimmed) if trimmed else None
    if match is None:
        raise QuantityError(f"{quote_text(text)} is not a quantity; write it like 250m, 2, 512Mi or 1G")
    sign, integer_part, fraction, exponent, suffix = match.groups(default="")
    digits = int(integer_part + fraction or "0")
    power = 3 - len(fraction)
    max_amount = _MAX_DECIMAL_AMOUNT
    if suffix in _POWERS_OF_1024:
        digits *= 1024 ** _POWERS_OF_1024[suffix]
        max_amount = _MAX_BINARY_AMOUNT
    elif exponent:
        power += max(-_MAX_EXPONENT, min(int(exponent), _MAX_EXPONENT))
    else:
        power += _POWERS_OF_10[suffix]
    amount: int = min(digits * 10**power if power >= 0 else -(-digits // 10**-power), max_amount)
    return -amount if sign == "-" else amount


def round_up_to_units(amount: int) -> int:
    return -(-amount // 1000)


def format_quantity(amount: int, *, binary: bool = False, exponent: bool = False) -> str:
    """Format `amount` thousandths as the shortest quantity without a fraction.

    `binary` selects suffixes such as Mi where possible, and `exponent` selects the form `1e3`.
    """
    if amount == 0:
        return "0"
    if binary and amount % 1000 == 0 and abs(amount) >= 1024_000:
        units = amount // 1000
        for suffix, power in reversed(_POWERS_OF_1024.items()):
            if units % 1024**power == 0:
                return f"{units // 1024**power}{suffix}"
        return str(units)
    power = -3
    while amount % 1000 == 0:
        amount //= 1000
        power += 3
    if power and (exponent or power not in _DECIMAL_SUFFIXES):
        return f"{amount}e{power}"
    return f"{amount}{_DECIMAL_SUFFIXES[power]}"


def describe_quantity(resource: str, amount: int) -> str:
    """Format `amount` of `resource` for a message. Bytes use the binary or decimal suffix, whichever is shorter."""
    if resource == "cpu":
        return format_quantity(amount)
    return min(format_quantity(amount), format_quantity(amount, binary=True), key=len)


@lru_cache(maxsize=1024, typed=True)
def canonicalize_quantity(raw_quantity: RawQuantity) -> str:
    """Return `raw_quantity` in the API server's canonical form: `0.5` is `500m`, and `1.5Gi` is `1536Mi`."""
    if isinstance(raw_quantity, float) and raw_quantity.is_integer() and abs(raw_quantity) < 1e21:
        raw_quantity = int(raw_quantity)  # Go encodes such a float as an integer in JSON.
    text = "0" if raw_quantity is None else str(raw_quantity).strip(" ")
    in_exponent_form = re.search("[eE][+-]?[0-9]", text) is not None
    return format_quantity(parse_millis(text), binary=text.endswith("i"), exponent=in_exponent_form)


def canonicalize_resource_lists(*resource_lists: dict[str, RawQuantity]) -> None:
    """Canonicalize every value of `resource_lists` in place. Raise QuantityError if one is not a quantity."""
    for quantities in resource_lists:
        for resource, raw_quantity in quantities.items():
            quantities[resource] = canonicalize_quantity(raw_quantity)
