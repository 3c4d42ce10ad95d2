"""Writes a config and the files beside it: all or nothing, and never over the user's edits."""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from fulmen._error import ExportError

_HEADER = "# Written by fulmen's export ({}). Another export keeps your edits, or refuses.\n"


def _checksum(body: str) -> str:
    """Of what the text says, whatever its comments and line ends."""
    try:
        meaning = repr(yaml.safe_load(body))
    except yaml.YAMLError:
        meaning = body
    return hashlib.sha256(meaning.encode()).hexdigest()[:12]


def config_text(sections: dict[str, Any]) -> str:
    body = yaml.safe_dump(sections, sort_keys=False, default_flow_style=None, allow_unicode=True)
    body = body.replace("${", r"\${")
    return _HEADER.format(_checksum(body)) + body


def read_back(text: str) -> dict[str, Any]:
    return yaml.safe_load(text.replace(r"\${", "${"))


def keeps_existing(path: Path, text: str) -> bool:
    """True if the file stands for this text, perhaps with edits. Raises if both have changed."""
    if not path.exists():
        return False
    existing = path.read_text(encoding="utf-8-sig", errors="replace")
    marks = re.findall(r"^# Written by fulmen's export \((\w+)\)", existing, re.MULTILINE)
    if _checksum(text) in (*marks, _checksum(existing)):
        return True
    if _checksum(existing) in marks:
        return False
    raise ExportError(
        f"{path} has edits, or is not from this export, and the export now has other settings. "
        "Move it away, export again, and copy your edits over."
    )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place whose files go to `folder` only if the export succeeds."""
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file. Name a folder.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".fulmen-") as name:
        yield Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(name).iterdir():
            file.replace(folder / file.name)
