"""The ranges of a spec's fields, and the base of every stored record."""

from typing import Annotated

from msgspec import Meta, Struct

Width = Annotated[int, Meta(ge=1, le=1 << 17)]
Count = Annotated[int, Meta(ge=1, le=1024)]
Vocab = Annotated[int, Meta(ge=2, le=1 << 20)]
Positions = Annotated[int, Meta(ge=1, le=1 << 26)]
Taps = Annotated[int, Meta(ge=2, le=8)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]


class Frozen(Struct, frozen=True, forbid_unknown_fields=True):
    pass
