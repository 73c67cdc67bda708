"""Writes a report or a chart as one file. It overwrites only an earlier file of the same kind."""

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
    header: str  # The file starts with this text, which shows that moeedge wrote it.

    def check_destination(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise MoeEdgeError(f"The folder {path.parent} does not exist. Make it, or choose another -o.")
        check_for_link_loop(path)
        # This fails before the work starts if the folder is read-only.
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
        if path.is_file():
            with path.open("rb") as file:
                if self.header.encode().startswith(file.read(len(self.header))):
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
        write_atomically(Path(os.path.realpath(path)), f"{self.header}\n{text}".encode())
