"""Images and histograms in a log row, and their conversion for TensorBoard and W&B."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fnhooks.engine.scope import warn_once
from fnhooks.wrappers.tensors import is_sharded, local_shard

MEDIA_KINDS = ("image", "histogram")
_GRID_COLUMNS = 8
_HALF_A_LEVEL = 0.5 / 255  # A pixel that is out of range by less than this is only rounded.
_WIDE_PIL_MODES = ("I", "F")  # These begin the modes of more than 8 bits, which `convert` clips.
_HISTOGRAM_BINS = 64


class Media(NamedTuple):
    """A metric that is to be drawn, as it stands in a row."""

    kind: str  # One of `MEDIA_KINDS`.
    value: Any  # As the user recorded it.


def local_part(value: Any) -> Any:
    """What this rank holds of a metric that may be a sharded tensor, or a list of them."""
    if isinstance(value, list | tuple) and any(map(is_sharded, value)):
        return [local_part(item) for item in value]
    if is_sharded(value) and any(placement.is_partial() for placement in value.placements):
        raise ValueError(
            "a Partial DTensor is only this rank's term of a sum over the ranks. Record its "
            "full_tensor() on all ranks"
        )
    return local_shard(value)


def to_pil_image(value: Any) -> Any:
    """A metric as an RGB or RGBA image of PIL. A batch of images becomes a grid."""
    from PIL import Image

    unwrapped = getattr(value, "image", value)  # A `wandb.Image` holds a PIL image there.
    if isinstance(unwrapped, Image.Image):
        if not unwrapped.mode.startswith(_WIDE_PIL_MODES):
            return unwrapped.convert("RGBA" if "A" in unwrapped.mode else "RGB")
        value = unwrapped
    pixels = _as_cpu_tensor(value)
    batch = pixels.reshape((1,) * (4 - pixels.ndim) + pixels.shape)
    if pixels.ndim not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4) or not batch.numel():
        raise ValueError(
            "an image must be of shape (H, W), (C, H, W) or (N, C, H, W), with 1, 3 or 4 channels, "
            f"got {tuple(pixels.shape)}. If the channels come last, record image.movedim(-1, -3)"
        )
    grid = _as_grid(_as_bytes(batch))
    if len(grid) == 1:  # Grey.
        grid = grid.expand(3, -1, -1)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())


def _as_cpu_tensor(value: Any) -> torch.Tensor:
    """A dense tensor of real numbers, whatever the user's default device is."""
    import numpy

    if isinstance(value, torch.Tensor):
        _check_not_freed(value)
        tensor = value.detach().cpu()
    elif isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
        tensor = torch.stack([_as_cpu_tensor(item) for item in value])
    else:
        array = numpy.asarray(value)
        # torch takes no array that is flipped, read-only or of another byte order, but this copy.
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.to_dense().real


def _check_not_freed(tensor: torch.Tensor) -> None:
    """FSDP2 shrinks the storage of a gathered weight to nothing. Reading it would crash."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    has_storage = is_plain and tensor.layout == torch.strided
    if has_storage and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(
            "its memory has been freed, as FSDP2 frees a weight after the backward "
            "pass. Record weight.detach().clone() before that"
        )


def _as_bytes(pixels: torch.Tensor) -> torch.Tensor:
    """Levels from 0 to 255. A range beyond the usual ones is scaled to fit, and never clipped."""
    if pixels.dtype == torch.uint8:
        return pixels
    values = pixels.double()
    finite = values.nan_to_num(posinf=0, neginf=0)
    black = min(0, finite.min().item())
    white = max(0, finite.max().item())
    # In a faint image, such as a gradient, even a small negative value is more than rounding.
    has_negatives = black < -_HALF_A_LEVEL * white
    is_from_0_to_1 = not has_negatives and white < 1 + _HALF_A_LEVEL
    is_from_0_to_255 = not pixels.is_floating_point() and black == 0 and white <= 255
    if is_from_0_to_1:
        black = 0
        white = 1
    elif is_from_0_to_255:
        white = 255
    brightness = ((values - black) / (white - black)).nan_to_num().clamp(0, 1)
    return (brightness * 255).round().byte()


def _as_grid(batch: torch.Tensor) -> torch.Tensor:
    """Tile a batch into one image of shape (C, H, W). Blank images fill up the last row."""
    columns = min(len(batch), _GRID_COLUMNS)
    blank_count = -len(batch) % columns
    blanks = batch.new_zeros((blank_count, *batch.shape[1:]))
    padded = torch.cat([batch, blanks])
    rows = [torch.cat(list(images), dim=2) for images in torch.split(padded, columns)]
    return torch.cat(rows, dim=1)


def finite_values(value: Any) -> Any:
    """The finite elements of a metric as a flat NumPy array, for a histogram."""
    values = _as_cpu_tensor(value).double()
    return values[values.isfinite()].numpy()


def bin_edges(values: Any) -> Any:
    """Even bins that hold all the values. NumPy's own fail for very close or very large ones."""
    import numpy

    low = values.min()
    high = values.max()
    if low == high:
        margin = max(0.5, abs(low) * 1e-6)
        low -= margin
        high += margin
    fractions = numpy.linspace(0, 1, _HISTOGRAM_BINS + 1)
    return numpy.unique(low * (1 - fractions) + high * fractions)


@contextlib.contextmanager
def drawing(name: str) -> Iterator[None]:
    """A picture that cannot be drawn costs nothing else in its row, and is not tried again."""
    try:
        yield
    except Exception as error:
        warn_once(("picture", name), f"{name!r} cannot be drawn, and is left out: {error!r}")
