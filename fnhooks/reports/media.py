"""Images and histograms in a log row, and their conversion for TensorBoard and W&B."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fnhooks.base.messages import describe

MEDIA_KINDS = ("image", "histogram")
_GRID_COLUMNS = 8


class Media(NamedTuple):
    """A metric that is to be drawn, as it stands in a row."""

    kind: str  # One of `MEDIA_KINDS`.
    value: Any  # As the user recorded it.


def to_pil_image(name: str, value: Any) -> Any:
    """The metric `name` as an RGB or RGBA image of PIL. A batch of images becomes a grid."""
    from PIL import Image

    unwrapped = getattr(value, "image", value)  # A `wandb.Image` holds a PIL image there.
    if isinstance(unwrapped, Image.Image):
        return unwrapped.convert("RGBA" if "A" in unwrapped.mode else "RGB")
    batch = _as_batch(name, torch.as_tensor(value).detach().cpu())
    if batch.dtype != torch.uint8:
        batch = batch.float().nan_to_num().clamp(0, 1)
        batch = (batch * 255).round().byte()
    grid = _as_grid(batch)
    if len(grid) == 1:  # Grey.
        grid = grid.expand(3, -1, -1)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())


def _as_batch(name: str, pixels: torch.Tensor) -> torch.Tensor:
    """One image or several, in the shape (N, C, H, W)."""
    batch = pixels
    while batch.ndim < 4:
        batch = batch.unsqueeze(0)
    if pixels.ndim not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4):
        raise ValueError(
            f"the image {name!r} must be of shape (H, W), (C, H, W) or (N, C, H, W), with 1, 3 or "
            f"4 channels, got {describe(tuple(pixels.shape))}"
        )
    return batch


def _as_grid(batch: torch.Tensor) -> torch.Tensor:
    """Tile a batch into one image of shape (C, H, W). Blank images fill up the last row."""
    columns = min(len(batch), _GRID_COLUMNS)
    blank_count = -len(batch) % columns
    blanks = batch.new_zeros((blank_count, *batch.shape[1:]))
    padded = torch.cat([batch, blanks])
    rows = [torch.cat(list(images), dim=2) for images in torch.split(padded, columns)]
    return torch.cat(rows, dim=1)


def finite_values(value: Any) -> Any:
    """The finite elements of a tensor or an array as a flat NumPy array, for a histogram."""
    values = torch.as_tensor(value).detach().cpu().double()
    return values[values.isfinite()].numpy()
