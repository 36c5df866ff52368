"""A mask drawn as text or as a PNG."""

import os
import struct
import zlib
from pathlib import Path

from torch import Tensor

_HIDDEN, _VISIBLE = (238, 240, 244), (23, 64, 139)
_SMALLEST_SIDE = 256


class Picture:
    """`density` is the visible share of each part of a mask, with queries down and keys across.

    A notebook shows it as an image, and `print` as text. A part with any visible pair, however few, is shaded, and
    one with any hidden pair is not solid.
    """

    def __init__(self, density: Tensor) -> None:
        self.density = density

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a PNG file."""
        if Path(path).suffix.lower() != ".png":
            raise ValueError(f"path is {str(path)!r}, but must end in .png")
        Path(path).write_bytes(self._repr_png_())

    def __str__(self) -> str:
        return self.text()

    def text(self, shades: str = "·░▒▓█") -> str:
        """Two characters for each part, so that it comes out square."""
        return "\n".join("".join(2 * shades[n] for n in row) for row in self._levels(len(shades)).tolist())

    def _levels(self, count: int) -> Tensor:
        between = 1 + (self.density * (count - 2)).long().clamp(max=count - 3)
        return between.where(self.density > 0, 0).where(self.density < 1, count - 1)

    def _repr_png_(self) -> bytes:
        count = 16
        zoom = max(1, _SMALLEST_SIDE // max(self.density.shape))
        pixels = self._levels(count).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
        shares = [0.0, *(0.3 + 0.7 * n / (count - 2) for n in range(count - 1))]
        palette = [round(a + share * (b - a)) for share in shares for a, b in zip(_HIDDEN, _VISIBLE, strict=True)]
        chunks = {
            b"IHDR": struct.pack(">2I5B", pixels.shape[1], pixels.shape[0], 8, 3, 0, 0, 0),
            b"PLTE": bytes(palette),
            b"IDAT": zlib.compress(b"".join(bytes([0, *row]) for row in pixels.tolist()), 9),
            b"IEND": b"",
        }
        return b"\x89PNG\r\n\x1a\n" + b"".join(
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
            for kind, data in chunks.items()
        )
