"""Writing grammars in llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moeedge.chat.schema import BadSchema, Schema

MAX_MEMBERS = 64  # A parametric rule remembers the members that it has seen in the bits of one word.
_MAX_CHARACTERS = 1 << 20
# Models write JSON compactly, with spaces, or indented. With no limit, one could fill its answer with spaces.
_SPACE = r"\n[ \t]{0,32}| "


class Lark:
    def __init__(self, control_tokens: Mapping[str, int] = {}) -> None:
        """llguidance matches a control token only by its id, and never by its text."""
        self._control_tokens = control_tokens
        self._control = re.compile(f"({'|'.join(map(re.escape, control_tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines = [f"SPACE: /{_SPACE}/", r"GAP: /\n\n?| /"]
        self._size = 0

    def grammar(self, body: str) -> str:
        # Otherwise llguidance allows only one way to split fixed text, which may not be the model's way.
        options = '%llguidance {"no_forcing": true}'
        return "\n".join([options, f"start: {body}", *self._lines])

    def literal(self, text: str) -> str:
        pieces = (piece for piece in self._control.split(text) if piece)
        ids = self._control_tokens
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else quote(piece) for piece in pieces) or '""'

    @staticmethod
    def regex(pattern: str) -> str:
        escapes = {"/": r"\/", "\n": r"\n"}
        escaped = re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern)
        return f"/{escaped}/"

    def new_name(self) -> str:
        self._lines.append("")
        return f"rule_{len(self._lines)}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:
            raise BadSchema("its grammar is too large")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body. Equal bodies share one, which is compiled once."""
        if (body, attributes) not in self._names:
            name = self.new_name()
            self.define(name + attributes, body)
            self._names[body, attributes] = name
        return self._names[body, attributes]

    def terminal(self, body: str) -> str:
        """Only a terminal may use `&` and `~`."""
        name = self.new_name().upper()
        self.define(name, body)
        return name

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(bodies)))

    def json(self, schema: Schema, *, lenient: bool = False) -> str:
        """A lenient rule ignores the keywords that cannot be enforced."""
        options = {
            "whitespace_pattern": _SPACE,
            "json_allow_general_unicode_escapes": True,
            "lenient": lenient,
            "coerce_one_of": lenient,
        }
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def in_any_order(
        self, required: Sequence[str], optional: Sequence[str], separator: str, other: str | None = None
    ) -> str:
        """Returns a rule for the members in any order. Only `other` may come more than once."""
        if len(required) > MAX_MEMBERS:
            raise BadSchema(f"it has over {MAX_MEMBERS} required parameters")
        members = [*required, *optional]
        counted = members[:MAX_MEMBERS]
        uncounted = members[MAX_MEMBERS:] + ([other] if other else [])
        if not counted:
            return self.rule(f"({other} ({separator} {other})*)?") if other else '""'
        member = self.new_name()
        rest = self.new_name()
        choices = [f"{body} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, body in enumerate(counted)]
        choices += [f"{body} {rest}::_" for body in uncounted]
        if_any_is_left = "" if uncounted else f" %if not(is_ones([0:{len(counted)}]))"
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        self.define(f"{member}::_", " | ".join(choices))
        self.define(f"{rest}::_", f'""{if_complete} | {separator} {member}::_{if_any_is_left}')
        return self.rule(f"{member}::0x0" if required else f'{member}::0x0 | ""')


def quote(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False)
