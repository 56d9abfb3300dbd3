"""Online adaptation: train on a stream only when its domain shifts.

After HAMLET (Colomer et al., "To Adapt or Not to Adapt?", ICCV 2023). These are ordinary hooks,
and all that they remember is in `state.memory`.
"""

from fnhooks.data.loaders import live
from fnhooks.online.adapting import (
    Adaptation,
    adapt,
    adaptation,
    adaptive_step,
    detect_shift,
    on_shift,
)
from fnhooks.online.streams import frame_rate, paired

__all__ = [
    "Adaptation",
    "adapt",
    "adaptation",
    "adaptive_step",
    "detect_shift",
    "frame_rate",
    "live",
    "on_shift",
    "paired",
]
