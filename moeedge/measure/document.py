"""Pages and charts: one file each, which may replace only another of its kind."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import jinja2

from moeedge.errors import MoeEdgeError
from moeedge.store.cache import write_atomically
from moeedge.store.destination import check_for_link_loop


class Document(NamedTuple):
    kind: str
    template: str
    opening: str  # By which moeedge knows its own.

    def check_destination(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise MoeEdgeError(f"The folder {path.parent} does not exist. Make it, or choose another -o.")
        check_for_link_loop(path)
        tempfile.TemporaryFile(
            dir=Path(os.path.realpath(path)).parent
        ).close()  # The folder may be read-only.
        if path.is_file():
            with path.open("rb") as file:
                if self.opening.encode().startswith(file.read(len(self.opening))):
                    return
        if path.exists():
            raise MoeEdgeError(f"{path} exists, and is not a {self.kind}. Choose another -o.")

    def write(self, path: Path, **values: object) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {"count": "{:,.0f}".format, "percent": "{:.1%}".format}
        text = environment.get_template(self.template).render(values)
        self.check_destination(path)
        write_atomically(Path(os.path.realpath(path)), f"{self.opening}\n{text}".encode())
