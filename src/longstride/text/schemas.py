"""How JSON is laid out under a schema."""

from collections.abc import Mapping
from typing import Any

# One fixed layout. A model then cannot spend its tokens on whitespace, and all punctuation between two
# values is forced, which makes it free to draft. Nothing may be approximated: an answer must validate.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": False,
    "lenient": False,
}


def for_llguidance(schema: Mapping[str, Any]) -> dict[str, Any]:
    """`schema` with our layout, in place of any options of its own."""
    return {**schema, "x-guidance": _LAYOUT}
