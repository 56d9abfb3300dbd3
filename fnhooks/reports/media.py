"""Pictures and histograms in a row, and their forms for the sinks that draw them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fnhooks.base.messages import describe

KINDS = ("image", "histogram")
_COLUMNS = 8


class Media(NamedTuple):
    kind: str
    value: Any


def image(name: str, value: Any) -> Any:
    """A PIL image. A batch becomes a grid."""
    from PIL import Image

    if isinstance(ready := getattr(value, "image", value), Image.Image):  # As `wandb.Image` has.
        return ready.convert("RGBA" if "A" in ready.mode else "RGB")
    pixels = torch.as_tensor(value).detach().cpu()
    batch = pixels[(None,) * (4 - pixels.ndim)]
    if not 2 <= pixels.ndim <= 4 or batch.shape[1] not in (1, 3, 4):
        raise ValueError(
            f"the image {name!r} must be of shape (H, W), (C, H, W) or (N, C, H, W), with 1, 3 or "
            f"4 channels, got {describe(tuple(pixels.shape))}"
        )
    if batch.dtype != torch.uint8:
        batch = batch.float().nan_to_num().clamp(0, 1).mul(255).round().byte()
    blanks = torch.zeros_like(batch[:1]).expand(-len(batch) % min(len(batch), _COLUMNS), -1, -1, -1)
    rows = [
        torch.cat(list(row), dim=2) for row in torch.split(torch.cat([batch, blanks]), _COLUMNS)
    ]
    grid = torch.cat(rows, dim=1)
    return Image.fromarray(grid.expand(max(len(grid), 3), -1, -1).permute(1, 2, 0).numpy())


def finite_values(value: Any) -> Any:
    """As a flat NumPy array, for a histogram."""
    values = torch.as_tensor(value).detach().cpu().double()
    return values[values.isfinite()].numpy()
