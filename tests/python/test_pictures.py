"""ImageFolderData against Pillow and torchvision."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from conftest import joined
from PIL import Image, ImageOps
from torchvision import datasets, transforms

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IN_BYTES = {"mean": [0, 0, 0], "std": [1 / 255] * 3}


def picture(width=97, height=61, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of(header, rows):
    parts = (b"IHDR", struct.pack(">2I5B", *header)), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def turned_in_rare_ways():
    png, jpeg = encoded(picture().quantize(16), "PNG"), encoded(picture(), "JPEG")
    short, long = (b"II*\0" + struct.pack("<IHHHIII", 8, 1, 274, kind, 1, 6, 0) for kind in (3, 4))
    profile = b"\nexif\n%8d\n%s\n" % (len(short), short.hex().encode())
    xmp = b'<rdf:Description tiff:Orientation="8"/>'
    chunks = {
        "exif": chunk(b"eXIf", short),
        "profile": chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)),
        "xmp": chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + xmp),
    }
    return {
        **{f"early_{name}.png": png[:33] + data + png[33:] for name, data in chunks.items()},
        **{f"late_{name}.png": png[:-12] + data + png[-12:] for name, data in chunks.items()},
        **{f"xmp.{kind}": encoded(picture(), kind, xmp=xmp) for kind in ("JPEG", "WEBP")},
        "long.jpg": jpeg[:2] + b"\xff\xe1\0\x22Exif\0\0" + long + jpeg[2:],
    }


def write(work, files):
    """The files go to class "a". Class "b" has one picture."""
    for name, content in {"../b/0.png": encoded(picture(), "PNG"), **files}.items():
        path = (work.folder / "pictures/a" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return {"train": "pictures", "val": "pictures"}


def kinds_of_files():
    rgb, deep = picture(), np.array(picture()).astype(np.uint16) * 257
    rgba = Image.merge("RGBA", (*rgb.split(), picture(seed=1).convert("L")))
    inks = Image.merge("CMYK", (*rgb.split(), picture(seed=2).convert("L")))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
    files = {
        "plain.jpg": encoded(rgb, "JPEG"),
        "progressive.JPEG": encoded(rgb, "JPEG", progressive=True, subsampling=0),
        "gray.jpg": encoded(rgb.convert("L"), "JPEG"),
        "cmyk.jpg": encoded(inks, "JPEG"),
        "more_at_the_end.jpg": encoded(rgb, "JPEG") + b"trailer",
        "really_a_png.jpg": encoded(rgb, "PNG"),
        "gray.png": encoded(rgb.convert("L"), "PNG"),
        "bits.png": encoded(rgb.convert("1"), "PNG"),
        "palette.png": encoded(rgb.quantize(16), "PNG", transparency=3),
        "alpha.png": encoded(rgba, "PNG"),
        "gray_alpha.png": encoded(rgba.convert("LA"), "PNG"),
        "rgb16.png": png_of((*rgb.size, 16, 2, 0, 0, 0), rows),
        "gray16.png": encoded(Image.fromarray(deep[..., 0]), "PNG"),
        "lossy.webp": encoded(rgb, "WEBP"),
        "alpha.webp": encoded(rgba, "WEBP", lossless=True),
        "animated.webp": encoded(rgb, "WEBP", save_all=True, append_images=[picture(seed=3)]),
        "deeper/tall.png": encoded(picture(40, 300), "PNG"),
        "tiny.png": encoded(picture(1, 1), "PNG"),
    }
    for turn in range(1, 9):
        (exif := Image.Exif())[0x0112] = turn
        for kind in ("JPEG", "PNG", "WEBP"):
            files[f"turned_{turn}.{kind}"] = encoded(rgb, kind, exif=exif)
    return files | turned_in_rare_ways()


def upright_rgb(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":  # Pillow's convert would clip it to white.
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [transforms.Resize(36), transforms.CenterCrop(32)]),
        ({"resize": 129}, [transforms.Resize(129), transforms.CenterCrop(32)]),
        ({"eval_crop": "none"}, [transforms.Resize((32, 32))]),
        ({"interpolation": "bicubic"}, [transforms.Resize(36, 3), transforms.CenterCrop(32)]),
    ],
)
def test_each_kind_of_file_gives_torchvisions_tensor(work, options, steps):
    data = write(work, kinds_of_files())
    steps = [*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    wanted = datasets.ImageFolder(
        work.folder / "pictures", transforms.Compose(steps), loader=upright_rgb
    )
    write(
        work, {".DS_Store": b"x", "._plain.jpg": b"x", "Thumbs.db": b"x", "../__MACOSX/a.jpg": b""}
    )
    got = work.record("validate", "ImageFolderData", {**data, "size": 32, **options})["val"]
    assert joined(got, "y").tolist() == wanted.targets
    by_name = sorted(range(len(wanted)), key=lambda index: wanted.samples[index][0])
    for ours, index in zip(joined(got, "x"), by_name, strict=True):
        levels = (ours - wanted[index][0]).abs() * torch.tensor(STD).view(3, 1, 1) * 255
        assert levels.max() < 2.01 and levels.mean() < 0.3, wanted.samples[index]


@pytest.mark.parametrize("options", [{}, {"subsampling": 1}, {"progressive": True}])
def test_decoding_only_a_crop_of_a_jpeg_gives_the_same_pixels(work, options):
    noise = np.random.default_rng(0).integers(256, size=(150, 203, 3), dtype=np.uint8)
    jpeg = encoded(Image.fromarray(noise), "JPEG", **options)
    batches = []
    for content in (jpeg, encoded(Image.open(io.BytesIO(jpeg)), "PNG")):
        data = write(work, {f"{index}.jpg": content for index in range(100)})
        got = work.record("fit", "ImageFolderData", {**data, "val": None, "size": 64})
        batches.append(joined(got["train"], "x"))
    assert batches[0].equal(batches[1])


def test_random_crops_and_flips_are_spread_as_torchvisions(work):
    # Red is the column and green the row, so a sample's corners tell where it was cut.
    across, down = np.meshgrid(np.arange(250), np.arange(180))
    image = Image.fromarray(np.dstack([across, down, 0 * down]).astype(np.uint8))
    data = write(work, {f"{index}.png": encoded(image, "PNG") for index in range(1500)})
    data |= {"val": None, "size": 32, "horizontal_flip": 0.5, "vertical_flip": 0.2, **IN_BYTES}
    flips = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip(0.2)]
    for crop, steps in {
        "random_resized": [transforms.RandomResizedCrop(32)],
        "random": [transforms.Resize(36), transforms.RandomCrop(32)],
    }.items():
        got = work.record("fit", "ImageFolderData", {**data, "train_crop": crop})["train"]
        transform = transforms.Compose([*steps, *flips, transforms.PILToTensor()])
        theirs = torch.stack([transform(image) for _ in range(1500)]).float()

        def measures(x):
            first, last = x[:, :2, 0, 0].round(), x[:, :2, -1, -1].round()
            sides = (last - first).abs()
            return [*first.T, *(last - first).T, sides.prod(1), sides[:, 0] / sides[:, 1]]

        for a, b in zip(measures(joined(got, "x")[:1500]), measures(theirs), strict=True):
            # Kolmogorov and Smirnov's distance, with a level of slack for rounding.
            slack, points = 0.02 * b.abs().mean(), b.view(-1, 1)
            assert (
                (a <= points - slack).float().mean(1) - (b <= points).float().mean(1)
            ).max() < 0.07
            assert (
                (b <= points).float().mean(1) - (a <= points + slack).float().mean(1)
            ).max() < 0.07


def scrambled(content):
    return content[:-400] + bytes([0xFF, 0xD3]) * 100 + content[-200:]


DAMAGED = {
    "empty.jpg": b"",
    **{f"other.{kind}": encoded(picture(), kind) for kind in ("BMP", "TGA")},
    "gif_without_an_ending": encoded(picture(), "GIF"),
    "page.jpg": b"<html>Not found</html>",
    **{f"cut.{kind}": encoded(picture(), kind)[:-300] for kind in ("JPEG", "PNG", "WEBP")},
    **{f"scrambled.{kind}": scrambled(encoded(picture(), kind)) for kind in ("JPEG", "PNG")},
    "huge.png": png_of((60_000, 60_000, 8, 2, 0, 0, 0), b""),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_picture_is_named_and_can_be_skipped(work, name):
    data = write(work, {"whole.jpg": encoded(picture(), "JPEG"), name: DAMAGED[name]})
    work.record("fit", "ImageFolderData", data, status=2)
    assert f"a/{name}: " in work.stderr and "skip_damaged" in work.stderr
    assert ("60000 x 60000" in work.stderr) == (name == "huge.png")
    got = work.record("fit", "ImageFolderData", {**data, "skip_damaged": True})
    assert joined(got["train"], "y").tolist() == [0, 1] and f"a/{name}: " in work.stderr


def test_a_large_folder_is_checked_by_the_ends_of_its_files(work):
    files = {"large.jpg": encoded(picture(), "JPEG") + bytes(20 << 20)}
    data = write(work, files | {"scrambled.jpg": DAMAGED["scrambled.JPEG"]})
    # The ends are whole, so the damage shows only when the picture is loaded.
    with pytest.raises(AssertionError, match="could not load sample 1"):
        work.record("validate", "ImageFolderData", data)
    write(work, {"cut.jpg": DAMAGED["cut.JPEG"]})
    work.record("validate", "ImageFolderData", data, status=2)
    assert "cut.jpg: the picture cannot be read: the file is cut short" in work.stderr
