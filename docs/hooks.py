"""What mkdocs.yml cannot say: pages from outside docs/, and docstrings as Markdown."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
OUTSIDE = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
PAGE = re.compile(r"\bdocs/(\w+\.md)(#[\w-]+)?")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, source in OUTSIDE.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))


def _link(match: re.Match[str]) -> str:
    """Return a link under the page's title, from a page in docs/reference/."""
    title = (ROOT / "docs" / match[1]).read_text(encoding="utf-8").partition("\n")[0]
    return f"[{title.removeprefix('# ')}](../{match[1]}{match[2] or ''})"


class Docstrings(griffe.Extension):
    """Fences the doctests and links the pages, since docstrings are written for `help()`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            linked = PAGE.sub(_link, obj.docstring.value)
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", linked)
