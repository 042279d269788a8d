"""Images that stay encoded in the cache, and are decoded when they are read."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

import replaystore as rs

_FORMATS = ["JPEG", "PNG"]
# For each of Pillow's modes: the mode to decode to, the dtype and the channels.
_MODES = {
    "L": ("L", "uint8", 1),
    "1": ("L", "uint8", 1),
    "LA": ("LA", "uint8", 2),
    "RGBA": ("RGBA", "uint8", 4),
    "I;16": ("I;16", "uint16", 1),
}
_COLOUR = ("RGB", "uint8", 3)
_PNG_DEPTH_AT = 24


class EncodedImage(bytes):
    """A JPEG or PNG file. A source yields a list of them, and users get [H, W, C] tensors.

    An empty one stands for an image of zeros.
    """

    def field(self) -> rs.Field:
        """The dtype and shape that decoding gives, from the header alone."""
        with self._open() as image:
            _, dtype, channels = _MODES.get(image.mode, _COLOUR)
            if image.format == "PNG" and self[_PNG_DEPTH_AT] == 16 and dtype != "uint16":
                raise ValueError("a 16-bit PNG with several channels cannot be decoded exactly")
            return rs.Field(dtype=dtype, shape=(image.height, image.width, channels))

    def pixels(self) -> NDArray[Any]:
        """The decoded image, as [H, W, C]."""
        with self._open() as image:
            mode = _MODES.get(image.mode, _COLOUR)[0]
            pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        return pixels.reshape(*pixels.shape[:2], -1)

    def _open(self) -> Any:
        from PIL import Image  # Which would slow the opening of datasets that have no images.

        return Image.open(io.BytesIO(self), formats=_FORMATS)
