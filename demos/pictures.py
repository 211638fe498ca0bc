"""Labelled pictures for the transfer-learning demo, and a frozen backbone's features of them."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

SPLITS = ("train", "val")
PHOTOGRAPH_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM")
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
    skipped: list[Path] = field(default_factory=list)
    pixels: int | None = None
    """The size to give a backbone that takes any size, if not its own default."""


def open_picture(picture: Picture) -> Image.Image:
    """Return a picture upright and in RGB, with white behind whatever is transparent."""
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture).convert("RGB")
    with Image.open(picture, formats=PHOTOGRAPH_FORMATS) as stored:
        stored.draft(None, (1024, 1024))  # a large JPEG decodes faster at a fraction of its size
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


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


def _is_photograph(path: Path) -> bool:
    try:
        open_picture(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    return True


def load_folder(root: Path) -> Dataset:
    """Read root/train/CLASS/ and root/val/CLASS/. A file's content decides, not its extension."""
    found: dict[str, list[tuple[Path, str]]] = {split: [] for split in SPLITS}
    skipped = []
    for split in SPLITS:
        if not (root / split).is_dir():
            raise InputError(
                f"{root / split} is not a folder; expected train/CLASS/ and val/CLASS/"
            )
        walk = os.walk(root / split, followlinks=True)
        paths = sorted(Path(folder, name) for folder, _, names in walk for name in names)
        for path in tqdm(paths, f"checking {split}", unit="file", leave=False):
            parts = path.relative_to(root / split).parts
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
            if len(parts) > 1 and not is_hidden and _is_photograph(path):
                found[split].append((path, parts[0]))
            else:
                skipped.append(path)
        if not found[split]:
            raise InputError(f"{root / split} has no photographs in folders named after classes")
    classes = sorted({name for _, name in found["train"]})
    if len(classes) < 2:
        raise InputError(f"{root / 'train'} needs two classes or more; it has only {classes[0]!r}")
    if unknown := sorted({name for _, name in found["val"]} - set(classes)):
        raise InputError(f"class {unknown[0]!r} is in val/ but has no photographs in train/")
    return Dataset(
        classes,
        {split: [path for path, _ in found[split]] for split in SPLITS},
        {split: [classes.index(name) for _, name in found[split]] for split in SPLITS},
        skipped,
    )


def _fingerprint(dataset: Dataset, backbone: str) -> str:
    digest = hashlib.sha256(f"{backbone} {dataset.pixels}".encode())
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
                images = [open_picture(picture) for picture in pictures[first : first + 16]]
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
