import inspect
import json
import re
import signal
from pathlib import Path

import pytest
from support import (
    ROOT,
    assert_same_run,
    finish,
    load,
    mse,
    new_state,
    noting,
    pause_at,
    rows_in,
    shuffled,
    start,
    torchrun,
)

import fnhooks as fh


def train(folder, *hooks, **options):
    hook = fh.chain(fh.standard(folder, fh.average(mse, shuffled()), **options), *hooks)
    return fh.fit(new_state(), shuffled(), fh.backprop(mse), hook, max_steps=12, resume=folder)


def test_it_leaves_a_record_a_log_the_best_model_and_a_checkpoint():
    state = train("a", config={"lr": 1})
    scores = {row["step"]: row["val/loss"] for row in rows_in("a/metrics.jsonl")}
    assert list(scores) == [5, 10, 12]
    assert state.best["val/loss"].value == min(scores.values())
    assert load("a/best-val_loss.pt")["step"] == min(scores, key=scores.get)
    assert load("a/checkpoint-000000012.pt")["config"] == {"lr": 1}
    assert json.loads(Path("a/run.json").read_text())["best"]


def test_it_chains_with_other_hooks_and_resumes_exactly():
    steps = []
    assert train(Path("a"), pause_at(7), trigger=fh.every(4)).paused
    resumed = train(Path("a"), noting(steps), trigger=fh.every(4))
    assert_same_run(resumed, train("b", trigger=fh.every(4)))
    assert (
        steps == [8, 9, 10, 11, 12]
        and rows_in("a/metrics.jsonl")[-1] == rows_in("b/metrics.jsonl")[-1]
    )


def test_without_validate_there_is_no_best_file():
    fh.fit(fh.State(), [3, 1], lambda state, loss: loss, fh.standard("a"))
    assert [row["loss"] for row in rows_in("a/metrics.jsonl")] == [2]
    assert not list(Path("a").glob("best*"))


@pytest.mark.parametrize(
    "options", [{"validate": [1]}, {"trigger": 100}, {"validate": len, "mode": "low"}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{list(options)[-1]} must"):
        fh.standard("a", **options)


SCRIPT = """
import os, signal, sys, torch.distributed as dist, fnhooks as fh
if "RANK" in os.environ:
    dist.init_process_group("gloo")
def step(state, batch):
    if state.step == 2:
        signal.raise_signal(signal.SIGTERM)
fh.fit(fh.State(), range(5), step, fh.standard("a"), resume="a")
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pause_and_a_resume_each_say_once_what_they_did(ranks):
    Path("train.py").write_text(SCRIPT)
    command = [*(torchrun(ranks) if ranks > 1 else ()), "train.py"]
    _, paused = finish(start(*command), 1 if ranks > 1 else -signal.SIGTERM)
    _, resumed = finish(start(*command))
    assert len(re.findall(r"fnhooks: paused at step 3 .*SIGTERM.*checkpoint-0+3.pt", paused)) == 1
    assert len(re.findall(r"fnhooks: resuming at step 3 from .*checkpoint-0+3.pt", resumed)) == 1


def test_the_manual_shows_its_source():
    body = inspect.getsource(fh.standard).split('"""')[-1]
    assert body in (ROOT / "docs/tutorial.md").read_text()
