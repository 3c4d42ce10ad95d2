"""Fills a folder with valid inputs for one fuzz target to start from: make_seeds.py NAME FOLDER"""

import gzip
import io
import itertools
import json
import struct
import sys
import zipfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent


def files(pattern: str) -> list[bytes]:
    return [path.read_bytes() for path in sorted(TESTS.glob(pattern))]


def small_safetensors() -> bytes:
    header = json.dumps(
        {
            "__metadata__": {"fulmen_format_version": "1", "resume_without.a": ""},
            "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
            "resume.b": {"dtype": "U8", "shape": [], "data_offsets": [8, 9]},
        }
    ).encode()
    return struct.pack("<Q", len(header)) + header + bytes(9)


def records_of(archive: bytes) -> bytes:
    """The other form that archive.cpp takes."""
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        names = [name for name in file.namelist() if "sample_inputs" not in name]
        parts = [(name.partition("/")[2].encode(), file.read(name)) for name in names]
    return b"".join(name + b"<record>" + content + b"<record>" for name, content in parts)


def pictures() -> list[bytes]:
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = 6  # Rotated.
    kinds = {"JPEG": "L RGB CMYK", "PNG": "1 P LA RGBA I;16", "WEBP": "RGB RGBA"}
    made = []
    for (kind, modes), other in itertools.product(kinds.items(), (False, True)):
        for mode in modes.split():
            file = io.BytesIO()
            picture = Image.radial_gradient("L").resize((41, 23)).convert(mode)
            picture.save(file, kind, exif=exif, progressive=other, lossless=other)
            made.append(file.getvalue())
    return made


def seeds(name: str) -> list[bytes]:
    if name == "picture":
        return pictures()
    table = 'Title\n\nn; c; y\r\n1,5; "a;""b"; yes\r\nNA; ; no\r\n-2e3; \u00e9; no\r\n;;\r\n'
    idx = struct.pack(">4B3I", 0, 0, 0x0B, 3, 2, 2, 3) + bytes(24)
    text = "{step:04d}-\u00e9\U0001f600/{val/loss:.2f}\r\n"
    anchors = (
        b"trainer: &t {max_time: {hours: 1}, callbacks: [ZClip]}\namp: {<<: {hysteresis: 2}}\n"
    )
    words = b"\1--trainer.callbacks+=AutoClip\1--optimizer.betas\1[0.9, 1e-1]\1--optimizer=Adam"
    archives = files("reference/archives/*.pt2")
    return {
        "archive": [*archives, *map(records_of, archives)],
        "checkpoint": [small_safetensors(), *files("checkpoints/*.safetensors")],
        "config": [anchors + words, *files("../configs/*.yaml"), *files("reference/*.yaml")],
        "idx": [idx, gzip.compress(idx, mtime=0)],
        "table": [table.encode(), table.encode("utf-16"), b'{"a":1,"y":0.5}\n{"a":null,"y":2}'],
        "text": [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")],
        "torch_file": files("reference/torch_files/*"),
    }[name]


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(sys.argv[1])):
        (folder / f"seed-{number}").write_bytes(seed)
