"""Labelled pictures for the transfer-learning demo, and a frozen backbone's features of them."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import SAMPLEFORMAT
from tqdm import tqdm

SPLITS = ("train", "val")
PHOTOGRAPH_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF")
HIDDEN = (".", "__MACOSX", "@eaDir", "@__thumb", "@Recycle", "#recycle", "#snapshot", "$RECYCLE")
"""How the names of hidden files start, and those of file servers' thumbnails and bins."""
WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16, 31, 32)))
DIGIT_PIXELS = 64
"""The digits are 8 x 8, so the 224 x 224 that photographs get would only take longer."""

Picture = Path | np.ndarray


class InputError(Exception):
    """Something that the person running the demo can put right."""


@dataclass
class Dataset:
    classes: list[str]
    pictures: dict[str, list[Picture]]
    labels: dict[str, list[int]]
    skipped: dict[Path, str] = field(default_factory=dict)
    """What was left out, and why."""
    pixels: int | None = None
    """The size to give a backbone that takes any size, if not its own default."""
    whites: dict[str, float] = field(default_factory=dict)
    """White in grey pictures of over 8 bits, by pixel type. All share it, so dark stays dark."""
    dark: dict[Path, str] = field(default_factory=dict)
    """Those that are nearly black on that scale, perhaps since they were saved on another."""


def _decode(path: Path) -> Image.Image | np.ndarray:
    """Return a picture upright. Grey of over 8 bits, which Pillow would clip, is an array."""
    with Image.open(path, formats=PHOTOGRAPH_FORMATS) as stored:
        stored.draft(None, (1024, 1024))  # a large JPEG decodes faster at a fraction of its size
        has_16_bits = any(";16" in str(tile[3]) for tile in stored.tile)
        is_signed = getattr(stored, "tag_v2", {}).get(SAMPLEFORMAT, (1,))[0] == 2
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "I" and not is_signed:
            values = values.view(np.uint32)
        if not np.isfinite(values).all() or values.min() < 0:
            raise ValueError("it has negative or undefined pixels; scale them to between 0 and 1")
        return values
    # Of 16-bit colour, Pillow keeps the high byte.
    if has_16_bits and 0 < np.asarray(image.convert("RGB")).max() < 16:
        raise ValueError("its colour fills at most 12 of its 16 bits; save it with 8 bits")
    return image.convert("RGBA")


def _white(brightest: float) -> float:
    """Return the lowest usual value of white that holds this pixel, or itself if none is near.

    Files seldom say which it is. A 12-bit camera writes 16-bit PNGs, for one.
    """
    usual = next((white for white in WHITES if brightest <= white), brightest)
    return usual if not brightest or brightest > usual / 16 else brightest


def open_picture(picture: Picture, whites: Mapping[str, float] | None = None) -> Image.Image:
    """Return a picture upright and in RGB, with white behind whatever is transparent.

    `whites` are those of its Dataset. Without them, its own brightest pixel decides.
    """
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture).convert("RGB")
    image = _decode(picture)
    if isinstance(image, np.ndarray):
        white = whites[image.dtype.name] if whites else _white(float(image.max()))
        return open_picture((image * (255 / white)).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def load_digits() -> Dataset:
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    pictures = list((255 - digits.images * 255 / 16).astype(np.uint8))
    train, val, train_labels, val_labels = model_selection.train_test_split(
        pictures, digits.target.tolist(), test_size=0.2, stratify=digits.target, random_state=0
    )
    return Dataset(
        [str(name) for name in digits.target_names],
        {"train": train, "val": val},
        {"train": train_labels, "val": val_labels},
        pixels=DIGIT_PIXELS,
    )


def summarise(reasons: Mapping[Path, str]) -> str:
    """Return each reason with its first file."""
    groups = defaultdict(list)
    for path, reason in reasons.items():
        groups[reason].append(path)
    return "; ".join(
        f"{first}{f' and {len(others)} more' if others else ''} ({reason})"
        for reason, (first, *others) in groups.items()
    )


def _files(top: Path, skipped: dict[Path, str]) -> Iterator[Path]:
    """Yield the visible files. A folder is read once, under its own name before any link's."""
    folders, seen = deque([top]), set()
    while folders:
        folder = folders.popleft()
        real = folder.resolve()
        above = [each.resolve() for each in folder.parents if each.is_relative_to(top)]
        if real in seen or any(each.is_relative_to(real) for each in above):
            skipped[folder] = "a link to a parent, or to a folder that is read already"
            continue
        seen.add(real)
        for path in sorted(folder.iterdir()):
            if path.name.startswith(HIDDEN):
                skipped[path] = "hidden, or a file server's own"
            elif not path.is_dir():
                yield path
            elif path.is_symlink():
                folders.append(path)
            else:
                folders.appendleft(path)


def _read_split(
    top: Path, skipped: dict[Path, str], brightest: dict[Path, tuple[str, float]]
) -> dict[Path, str]:
    """Return each photograph's class, and note the type and brightest pixel of deep grey ones."""
    if not top.is_dir():
        raise InputError(f"{top} is not a folder; expected train/CLASS/ and val/CLASS/")
    found: dict[Path, str] = {}
    unread: dict[str, dict[Path, str]] = defaultdict(dict)
    for path in tqdm(
        sorted(_files(top, skipped)), f"checking {top.name}", unit="file", leave=False
    ):
        if path.parent == top or not path.is_file():
            skipped[path] = "not a file in a class's folder"
            continue
        # macOS spells an accented letter as two characters, and other systems as one.
        name = unicodedata.normalize("NFC", path.relative_to(top).parts[0])
        try:
            image = _decode(path)
        except UnidentifiedImageError:
            skipped[path] = unread[name][path] = f"not a readable {', '.join(PHOTOGRAPH_FORMATS)}"
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            skipped[path] = unread[name][path] = str(error).partition(" (")[0]
        else:
            found[path] = name
            if isinstance(image, np.ndarray):
                brightest[path] = image.dtype.name, float(image.max())
    if empty := sorted(set(unread) - set(found.values())):
        raise InputError(
            f"class {empty[0]!r} has no photograph that can be read: "
            f"{summarise(unread[empty[0]])}. Convert its files, or remove its folder"
        )
    if not found:
        raise InputError(f"{top} has no photographs in folders named after classes")
    return found


def load_folder(root: Path) -> Dataset:
    """Read root/train/CLASS/ and root/val/CLASS/. A file's content decides, not its extension."""
    skipped: dict[Path, str] = {}
    brightest: dict[Path, tuple[str, float]] = {}
    found = {split: _read_split(root / split, skipped, brightest) for split in SPLITS}
    classes = sorted(set(found["train"].values()))
    if len(classes) < 2:
        raise InputError(f"{root / 'train'} needs two classes or more; it has only {classes[0]!r}")
    if unknown := sorted(set(found["val"].values()) - set(classes)):
        raise InputError(f"class {unknown[0]!r} is in val/ but has no photographs in train/")
    whites = {kind: _white(value) for kind, value in sorted(brightest.values())}  # the last stays
    dark = {
        path: f"another {kind} picture makes {whites[kind]:g} white"
        for path, (kind, value) in brightest.items()
        if 0 < 16 * value <= whites[kind]
    }
    return Dataset(
        classes,
        {split: list(found[split]) for split in SPLITS},
        {split: [classes.index(name) for name in found[split].values()] for split in SPLITS},
        skipped,
        whites=whites,
        dark=dark,
    )


def _fingerprint(dataset: Dataset, backbone: str) -> str:
    digest = hashlib.sha256(f"{backbone} {dataset.pixels}".encode())
    for kind, white in dataset.whites.items():
        digest.update(f"{kind} {white}".encode())
    for file in sorted(Path(backbone).glob("*")):  # a backbone that is a local folder can change
        digest.update(f"{file} {file.stat().st_mtime_ns}".encode())
    for split in SPLITS:
        digest.update(split.encode())
        for picture in dataset.pictures[split]:
            digest.update(picture.read_bytes() if isinstance(picture, Path) else picture.tobytes())
    return digest.hexdigest()[:16]


@torch.no_grad()
def _compute_features(
    dataset: Dataset, backbone: str, device: torch.device
) -> dict[str, torch.Tensor]:
    import transformers

    transformers.logging.set_verbosity_error()  # it would report the unused classifier's weights
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(backbone)
        model = transformers.AutoModel.from_pretrained(backbone).to(device, torch.float32).eval()
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load the backbone {backbone!r}: {error}") from None
    options = {}
    if dataset.pixels and not hasattr(model.config, "image_size"):
        options["size"] = dict.fromkeys(dict(processor.size), dataset.pixels)
    features = {}
    for split, pictures in dataset.pictures.items():
        parts = []
        with tqdm(desc=f"features of {split}", total=len(pictures), unit="picture") as bar:
            for first in range(0, len(pictures), 16):
                batch = pictures[first : first + 16]
                images = [open_picture(picture, dataset.whites) for picture in batch]
                pixels = processor(images, return_tensors="pt", **options)["pixel_values"]
                hidden = model(pixel_values=pixels.to(device)).last_hidden_state
                # The mean over positions: a convolutional map's, or a transformer's tokens.
                parts.append(hidden.mean((2, 3) if hidden.ndim == 4 else 1).cpu())
                bar.update(len(images))
        features[split] = torch.cat(parts)
    return features


def get_features(
    dataset: Dataset, backbone: str, device: torch.device, cache: Path
) -> dict[str, torch.Tensor]:
    """Return each split's features, computed once for these pictures and this backbone."""
    path = cache / f"features-{_fingerprint(dataset, backbone)}.pt"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        torch.save(_compute_features(dataset, backbone, device), partial)
        partial.replace(path)
    return torch.load(path, map_location=device)
