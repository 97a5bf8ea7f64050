"""Finds a quantity in a stored object that the API server accepts, but that is too long for `parse_millis`."""

from typing import Annotated

import msgspec

from webhook.api.meta import PartialStruct
from webhook.api.quantity import MAX_QUANTITY_LENGTH

_BoundedQuantity = Annotated[str, msgspec.Meta(max_length=MAX_QUANTITY_LENGTH)]
_Quantities = dict[str, _BoundedQuantity] | None


class _QuantityFields(PartialStruct):
    """Every path to a quantity that Podwright parses, in any kind. One recursive type covers all nesting levels."""

    spec: "_QuantityFields | None" = None
    status: "_QuantityFields | None" = None
    template: "_QuantityFields | None" = None
    job_template: "_QuantityFields | None" = None
    resources: "_QuantityFields | None" = None
    empty_dir: "_QuantityFields | None" = None
    containers: "list[_QuantityFields] | None" = None
    init_containers: "list[_QuantityFields] | None" = None
    volumes: "list[_QuantityFields] | None" = None
    # A list in a LimitRange.
    limits: "dict[str, _BoundedQuantity] | list[_QuantityFields] | None" = None
    size_limit: _BoundedQuantity | None = None
    requests: _Quantities = None
    overhead: _Quantities = None
    allocatable: _Quantities = None
    hard: _Quantities = None
    used: _Quantities = None
    min: _Quantities = None
    max: _Quantities = None
    default: _Quantities = None
    default_request: _Quantities = None
    max_limit_request_ratio: _Quantities = None


_decode_quantity_fields = msgspec.json.Decoder(_QuantityFields).decode


def find_oversized_quantity(item: msgspec.Raw) -> str | None:
    """Return the path of the field in the encoded object `item` that holds such a quantity, or None."""
    try:
        _decode_quantity_fields(item)
    except msgspec.ValidationError as error:
        cause, _, location = str(error).partition(" - at `$.")
        if f"length <= {MAX_QUANTITY_LENGTH}" in cause:
            return location.removesuffix("`").removesuffix("[...]")
    return None
