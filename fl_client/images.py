"""Decoding images, once, into arrays in memory."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import structlog
from PIL import Image, ImageOps

from fedkeel.errors import UserError
from fedkeel.tensors import Array
from fl_client.folders import Sample

log = structlog.get_logger()

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class Images:
    pixels: Array  # uint8, (samples, height, width, 3)
    labels: Array  # int64, (samples,)

    def __len__(self) -> int:
        return len(self.labels)


def decode(path: str, size: int) -> Array:
    with Image.open(path, formats=_FORMATS) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion clips to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def load(samples: Sequence[Sample], size: int) -> Images:
    """Unreadable files are skipped and named, up to one file or one in ten."""
    pixels = np.empty((len(samples), size, size, 3), np.uint8)
    labels: list[int] = []
    skipped: list[tuple[str, str]] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's remarks on transparency and odd EXIF data.
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        for path, label in samples:
            try:
                pixels[len(labels)] = decode(path, size)
                labels.append(label)
            except Exception as error:  # Pillow's decoders raise errors of many types.
                skipped.append((path, str(error)))
    if skipped and (not labels or len(skipped) > max(1, len(samples) / 10)):
        raise UserError(
            f"{len(skipped)} of {len(samples)} images cannot be read, such as {skipped[0][0]} "
            f"({skipped[0][1]}); replace or remove them"
        )
    for path, why in skipped:
        log.warning("image skipped", path=path, why=why)
    return Images(pixels[: len(labels)], np.array(labels, np.int64))
