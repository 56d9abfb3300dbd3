"""`standard`, the chain that a usual project needs. It is made of public names alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal

import fnhooks as fh

_EVERY_EPOCH = fh.every_epoch()


def standard(
    folder: str | os.PathLike[str],
    validate: Callable[..., Any] | None = None,
    *,
    metric: str = "val/loss",
    mode: Literal["min", "max"] = "min",
    trigger: fh.Trigger = _EVERY_EPOCH,
    config: Any = None,
) -> fh.Hook:
    """The record, a log, the bar, evaluations, the best file, checkpoints and `pause_on_signal`.

    It chains with hooks of your own. To change a part of it, copy its source.

    Args:
        folder: The local folder for all the run's files. Pass it to `fit` as `resume=` too.
        validate: `validate(model)`, as for `evaluate`. Without it there is no best file.
        metric: The result of `validate` that decides which model is best.
        mode: `"min"` or `"max"`, whichever is better for that metric.
        trigger: When to evaluate, besides at the end. The log gets a row then, and every 50 steps.
        config: The run's settings, as for `run_record`.

    Examples:
        >>> state = fh.State(torch.nn.Linear(1, 1))
        >>> _ = fh.fit(state, [0.3, 0.2], lambda s, loss: loss, standard("a", lambda model: 0.1))
        >>> sorted(name for name in os.listdir("a") if not name.startswith("."))
        ['best-val_loss.pt', 'checkpoint-000000002.pt', 'metrics.jsonl', 'run.json']
    """
    if not (validate is None or callable(validate)):
        raise TypeError(f"validate must be a function such as average(...), got {validate!r}")
    if not isinstance(trigger, fh.Trigger):
        raise TypeError(f"trigger must be a trigger such as every(1000), got {trigger!r}")
    judge = []
    if validate is not None:
        judge = [fh.evaluate(validate), fh.save_best(folder, metric, mode=mode)]
    return fh.chain(
        fh.run_record(folder, config),
        (trigger | fh.at_end)(*judge),
        (trigger | fh.every(50))(fh.log(fh.jsonl(os.path.join(folder, "metrics.jsonl")))),
        fh.progress_bar(["loss", metric]),
        fh.every_seconds(600)(fh.checkpoint(folder)),
        fh.pause_on_signal(),
    )
