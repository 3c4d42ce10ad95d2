"""Writes several programs to one archive, with one copy of their weights."""

import copy
import json
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from fulmen._error import ExportError, summary

MAIN_PROGRAM = "model"


def _records(archive: zipfile.ZipFile) -> dict[str, str]:
    """Each record is in a folder that is named after the file."""
    return {name.partition("/")[2]: name for name in archive.namelist()}


def _add_record(archive: zipfile.ZipFile, record: str, content: bytes | str) -> None:
    folder = archive.namelist()[0].partition("/")[0]
    archive.writestr(zipfile.ZipInfo(f"{folder}/{record}"), content)


def _add_program(archive: zipfile.ZipFile, name: str, source: zipfile.ZipFile) -> None:
    folder = archive.namelist()[0].partition("/")[0]
    records = _records(source)

    add = partial(_add_record, archive)

    for pattern in ("models/{}.json", "data/sample_inputs/{}.pt"):
        add(pattern.format(name), source.read(records[pattern.format(MAIN_PROGRAM)]))
    weights = "data/weights/{}_weights_config.json"
    add(weights.format(name), archive.read(f"{folder}/{weights.format(MAIN_PROGRAM)}"))

    constants = "data/constants/{}_constants_config.json"
    config = json.loads(source.read(records[constants.format(MAIN_PROGRAM)]))
    for record in {entry["path_name"] for entry in config["config"].values()}:
        add(f"data/constants/{record}_{name}", source.read(records[f"data/constants/{record}"]))
    for entry in config["config"].values():
        entry["path_name"] += f"_{name}"
    add(constants.format(name), json.dumps(config))


def _save(program: ExportedProgram, path: Path, extra_files: dict[str, str]) -> None:
    try:
        torch.export.save(program, path, extra_files=extra_files)
    except OSError:
        raise
    except Exception as error:
        cause = summary(error.__cause__ or error)
        raise ExportError(
            f"torch.export cannot write the graph: {cause}. Compute that with tensors, or with "
            "+, -, * and // on sizes."
        ) from None


def _without_weights(program: ExportedProgram) -> ExportedProgram:
    """It shares those of the main program, so writing them would only take time."""
    bare = copy.copy(program)
    bare._state_dict = {name: torch.nn.Parameter(torch.empty(0)) for name in program.state_dict}
    return bare


def write_archive(
    path: Path,
    programs: dict[str, ExportedProgram],
    manifest: dict[str, Any],
    files: dict[str, bytes],
) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole, part = Path(folder, "model.pt2"), Path(folder, "part.pt2")
        extra_files = {"fulmen.json": json.dumps(manifest)}
        _save(programs[MAIN_PROGRAM], whole, extra_files)
        for name, program in programs.items():
            if name == MAIN_PROGRAM:
                continue
            _save(_without_weights(program), part, {})
            with zipfile.ZipFile(whole, "a") as archive, zipfile.ZipFile(part) as source:
                _add_program(archive, name, source)
        with zipfile.ZipFile(whole, "a") as archive:
            for name, content in files.items():
                _add_record(archive, name, content)
        whole.replace(path)
