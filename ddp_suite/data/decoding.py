"""Turning an image file into the picture that a person sees."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ddp_suite.data import bands
from ddp_suite.data.bands import MAX_PIXELS, Bands, Levels, Pixels
from ddp_suite.data.preprocessing import resize
from ddp_suite.errors import UserError, import_extra

# Not all of Pillow's formats: some hand the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GREY_MODES = ("1", "L", "LA", "I", "F")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"ftyphe", b"ftypmi", b"ftypms")
_JPEG_END = b"\xff\xd9"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit.
# It complains of the bands that tifffile then reads.
logging.getLogger("PIL.TiffImagePlugin").disabled = True


class BrokenImage(UserError):
    pass


@dataclass(frozen=True)
class Member:
    """An image out of a container: a file's bytes, or values as height x width x bands."""

    name: str
    content: bytes | NDArray[Any]

    def __str__(self) -> str:
        return self.name


Stored = str | Member
"""A file's path, or what a container gave."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Any failure in the block is reported as this image's."""
    try:
        yield
    except (BrokenImage, MemoryError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        cause = str(error).removesuffix(".") or type(error).__name__
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it has more than {MAX_PIXELS:,} pixels"
        elif isinstance(error, UnidentifiedImageError):
            cause = f"it is none of {', '.join(_FORMATS)}"
        raise BrokenImage(
            f"Cannot read {name}: {cause}. Fix or remove it, "
            "or set dataset.skip_broken=true (for predict, skip_broken=true)."
        ) from error


@contextmanager
def open_image(
    stored: Stored, keeps_values: bool = False, alpha_is_band: bool = False
) -> Iterator[Image.Image | Bands]:
    """Pillow's image, of which only the header has been read, or else `Bands`.

    With `keeps_values`, they are also given where Pillow would lose some depth or a band.
    """
    with reading(stored), ExitStack() as stack:
        if isinstance(stored, str):
            stream: IO[bytes] = stack.enter_context(Path(stored).open("rb"))
        elif isinstance(stored.content, bytes):
            stream = io.BytesIO(stored.content)
        else:
            yield Bands(stored.content)
            return
        start = stream.read(32)
        image = None
        if start[4:10] in _HEIF_BRANDS and "HEIF" not in Image.OPEN:
            import_extra("pillow_heif", "heic").register_heif_opener()
        try:
            Image.init()
            formats = [name for name in _FORMATS if name in Image.OPEN]
            image = stack.enter_context(Image.open(stream, formats=formats))
        except UnidentifiedImageError:
            if not start.startswith(_TIFF_STARTS):
                raise
        if image and image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        found = _bands(image, stream, start, alpha_is_band) if keeps_values or not image else None
        opened = found or image
        assert opened
        yield opened


def _bands(image: Image.Image | None, stream: IO[bytes], start: bytes, alpha_is_band: bool) -> Bands | None:
    if not image or image.format == "TIFF":
        try:
            return bands.read_tiff(stream, bool(image), alpha_is_band)
        except Image.DecompressionBombError:
            raise
        except Exception as error:  # What tifffile raises differs by its version.
            raise ValueError(f"it is a TIFF that is damaged or of an unknown kind ({error})") from error
    if _is_deep(image):
        return Bands(np.asarray(image)[..., None], None, _orientation(image))
    if image.format == "PNG" and start[24] == 16:  # Its bit depth.
        orientation = _orientation(image)
        stream.seek(0)
        return bands.read_deep_png(stream.read(), orientation, alpha_is_band)
    if alpha_is_band and image.mode == "RGBA":
        return Bands(np.asarray(image), None, _orientation(image))
    return None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def channels_of(image: Image.Image | Bands) -> int:
    if isinstance(image, Bands):
        return int(image.values.shape[2])
    return 1 if image.mode.partition(";")[0] in _GREY_MODES else 3


def alpha_of(image: Image.Image | Bands) -> NDArray[Any] | None:
    """A colour image's, from 0 to 1."""
    if isinstance(image, Bands):
        return image.opacity if channels_of(image) == 3 else None
    return np.asarray(image.getchannel("A")) / 255 if image.mode == "RGBA" else None


def decode(
    stored: Stored,
    channels: int | None,
    shorter_side: int | None = None,
    levels: Levels | None = None,
) -> Pixels:
    """Height x width x channels: upright, 8-bit, on white, and shrunk to `shorter_side` if larger."""
    keeps_values = bool(levels) or channels not in (1, 3)
    with open_image(stored, keeps_values, alpha_is_band=channels == 4) as image:
        channels = channels or channels_of(image)
        if isinstance(image, Bands):
            pixels = _from_bands(image, channels, levels, str(stored))
        else:
            pixels = _from_pillow(image, stored, 1 if channels == 1 else 3, shorter_side)
    if pixels.shape[2] != channels:
        raise UserError(f"{stored} has {pixels.shape[2]} bands, but the model takes {channels}.")
    if not shorter_side or (scale := shorter_side / min(pixels.shape[:2])) >= 1:
        return pixels
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    shrunk = resize(planes, (round(pixels.shape[0] * scale), round(pixels.shape[1] * scale)), "bicubic")
    return shrunk[0].permute(1, 2, 0).contiguous().numpy()


def _from_pillow(image: Image.Image, stored: Stored, channels: int, shorter_side: int | None) -> Pixels:
    full_size = image.size
    if shorter_side:
        image.draft(None, (shorter_side, shorter_side))  # A large JPEG can skip most of its work.
    if (image.format, image.mode, channels, image.size) == ("JPEG", "RGB", 3, full_size) and (
        _orientation(image) not in _TURNS
    ):
        # The same pixels, without Pillow's three copies. It refuses any flaw, which Pillow then judges.
        with suppress(ValueError):
            exactly = {"fastdct": False, "fastupsample": False, "strict": True}
            return np.asarray(simplejpeg.decode_jpeg(_content(stored), **exactly))
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or not (whole := _with_end_marker(stored)):
            raise
        return _from_pillow(Image.open(io.BytesIO(whole)), stored, channels, shorter_side)
    if _is_deep(image) and getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        bands.warn_of_guess(f"{stored} stores white as 0, and is read as a negative")
    picture = _converted(image, channels, str(stored))
    if (turn := _TURNS.get(_orientation(image))) is not None:
        picture = picture.transpose(turn)
    return np.array(picture).reshape(picture.height, picture.width, channels)


def _content(stored: Stored) -> bytes:
    return Path(stored).read_bytes() if isinstance(stored, str) else bytes(stored.content)


def _with_end_marker(stored: Stored) -> bytes | None:
    """If the JPEG lacks nothing else. One that lacks pixels would take them from whatever follows its end."""
    content = _content(stored).removesuffix(_JPEG_END[:1])
    endings = (io.BytesIO(content + filler * 64 + _JPEG_END) for filler in (b"", b"\x55", b"\xaa"))
    return content + _JPEG_END if len({Image.open(file).tobytes() for file in endings}) == 1 else None


def _orientation(image: Image.Image) -> int:
    """Not ImageOps.exif_transpose, which rewrites the other tags and fails on mistyped ones."""
    with suppress(Exception):  # Malformed EXIF can fail in any way, and the picture is none the worse.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _from_bands(image: Bands, channels: int, levels: Levels | None, name: str) -> Pixels:
    pixels = image.pixels(levels, name)
    if (turn := _TURNS.get(image.orientation)) is not None:
        pixels = np.dstack(
            [np.array(Image.fromarray(band).transpose(turn)) for band in pixels.transpose(2, 0, 1)]
        )
    if (pixels.shape[2], channels) == (3, 1):
        return to_pixels(Image.fromarray(pixels), 1)
    return pixels.repeat(3, axis=2) if (pixels.shape[2], channels) == (1, 3) else np.array(pixels, order="C")


def to_pixels(image: Image.Image, channels: int, levels: Levels | None = None) -> Pixels:
    """An image that someone else has opened, as height x width x channels."""
    return np.array(_converted(image, channels, "An image", levels)).reshape(image.height, image.width, -1)


def _converted(image: Image.Image, channels: int, name: str, levels: Levels | None = None) -> Image.Image:
    if _is_deep(image):  # Pillow's own conversion would clip it to white.
        image = Image.fromarray(bands.eight_bit(np.asarray(image), levels, name))
    picture = _on_white(image)
    mode = "L" if channels == 1 else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
