import importlib
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_same, finish, load, rows_in, saved_steps, start, torchrun, wait_for
from torch.utils.data import DataLoader

import fnhooks as fh
from fnhooks.testing import check_resume

EXAMPLES = ROOT / "examples"
sys.path.append(str(EXAMPLES))


def test_digits_with_its_hook_equals_the_hand_written_loop():
    import digits

    train, val, test = digits.splits()
    loader, plain = DataLoader(train, 32, shuffle=True), digits.new_state()
    for _ in range(3):
        for batch in loader:
            plain.optimizer.zero_grad()
            digits.loss_fn(plain.model, batch).backward()
            plain.optimizer.step()
    hook = digits.make_hook("a", val, test)
    fh.fit(digits.new_state(), loader, fh.backprop(digits.loss_fn), hook, max_epochs=3)
    assert_same(load("a/checkpoint-000000114.pt")["model"], plain.model.state_dict())


def test_the_demo_carries_on_after_a_kill_and_scores_its_best_model():
    demo = start(EXAMPLES / "digits.py")
    wait_for(lambda: saved_steps("runs/digits")[-1:] >= [200], demo)
    demo.kill()
    finish(demo, -signal.SIGKILL)
    out, progress = finish(start(EXAMPLES / "digits.py"))
    assert int(re.search(r"(\d+)/3800", progress)[1]) > 200 and "early_stop" in out
    step, accuracy = re.search(r"best model: step (\d+), test accuracy ([\d.]+)%", out).groups()
    assert float(accuracy) >= 96 and int(step) == load("runs/digits/best-val_loss.pt")["step"]
    attempts = json.loads(Path("runs/digits/run.json").read_text())["attempts"]
    assert [attempt["status"] for attempt in attempts] == ["killed", "ended"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_language_model_ends_with_the_same_weights_after_sigterm(ranks):
    def launch(folder):
        launcher = torchrun(ranks) if ranks > 1 else []
        return start(*launcher, EXAMPLES / "language_model.py", "--folder", folder, "--steps", 60)

    whole, _ = finish(launch("a"))
    job, log = launch("b"), Path("b/metrics.jsonl")
    wait_for(lambda: log.exists() and log.read_text(), job)
    job.terminate()
    finish(job, -signal.SIGTERM if ranks == 1 else 1)
    assert 25 <= saved_steps("b")[-1] < 60
    assert finish(launch("b"))[0].splitlines()[-1] == whole.splitlines()[-1]
    first, *_, last = rows_in(log)
    assert last["val/loss"] < 3.5 and first["eta_seconds"] > 0 and first["tokens_per_second"] > 0
    assert "sample/text" in first and any(Path("b").glob("events.out.tfevents.*"))


def test_adapting_on_shift_keeps_most_of_the_gain_on_few_steps(monkeypatch, capsys):
    import online_adaptation

    monkeypatch.setattr(sys, "argv", ["online_adaptation.py", "--seeds", "0"])
    online_adaptation.main()
    out = capsys.readouterr().out
    rows = {
        name: (float(acc), float(share))
        for name, acc, share in re.findall(r"(\w+) +(\S+)% +(\S+)%", out)
    }
    assert rows["always"][0] > rows["never"][0] + 10 and rows["on_shift"][1] <= 30
    assert float(re.search(r"keeps (\S+)%", out)[1]) >= 95
    assert Path("runs/online_adaptation.png").stat().st_size > 10_000


def test_the_custom_schedule_keeps_the_laws():
    import custom_schedule

    custom_schedule.test_squares_keeps_the_laws()
    assert list(custom_schedule.Squares(2).steps(20)) == [2, 8, 18]


def checked(name):
    example = importlib.import_module(name)
    if name == "digits":
        return lambda hook, folder: example.train(folder, hook)
    if name == "language_model":
        return lambda hook, folder: example.train(folder, 50, hook)
    if name == "own_loop_accelerate":
        return lambda hook, folder: example.train(example.Accelerator(cpu=True), folder, 50, hook)
    clean, held_out = example.splits(0)
    model = example.pretrained(clean)

    def follow(hook, folder):  # A recording stands in for the camera, whose frames would be gone.
        torch.manual_seed(0)
        example.follow(model, clean, example.camera(held_out, 0), "always", hook, resume=folder)

    return follow


@pytest.mark.parametrize(
    ("name", "steps"),
    [("digits", 42), ("language_model", 4), ("own_loop_accelerate", 20), ("online_adaptation", 12)],
)
def test_the_example_resumes_exactly(name, steps):
    check_resume(checked(name), steps=steps)


@pytest.mark.filterwarnings("ignore:fnhooks.*skipped")
def test_the_healed_run_ends_near_the_clean_one_and_the_unprotected_one_does_not():
    import self_healing

    runs = self_healing.compare(seed=0)
    clean, unprotected, healed = (state.metrics for state, _ in runs.values())
    assert healed["val/loss"] < 1.05 * clean["val/loss"] and healed["roll_backs"] > 0
    assert not unprotected["val/loss"] < 1.05 * clean["val/loss"] and "roll_backs" not in clean
    self_healing.plot(runs, Path("plot.png"))
    check_resume(lambda hook, folder: self_healing.train(folder, 0, hook), steps=35, cuts=[30])


def test_lora_on_a_tiny_model_learns_resumes_exactly_and_saves_only_the_adapter():
    import finetune_lora
    import transformers

    def train(hook, folder):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=256, n_positions=96, n_embd=32, n_layer=1, n_head=2
        )
        config.bos_token_id = config.eos_token_id = 0
        base = transformers.GPT2LMHeadModel(config).eval()
        return finetune_lora.train(base, lambda text: list(text.encode()), folder, 6000, hook)

    state = train(fh.chain(), "a")
    rows, saved = rows_in("a/metrics.jsonl"), load(max(Path("a").glob("checkpoint*")))
    assert (
        state.metrics["val/perplexity"] < rows[0]["val/perplexity"] and rows[-1]["tokens"] >= 6000
    )
    assert all("lora" in key for key in saved["model"]) and len(list(Path("a").glob("best*"))) == 3
    check_resume(train, cuts=[5])


def run_stages(folder, kill_in=None, after_steps=None):
    """Run the example in a child, and return its exit code. It logs to `<folder>.log`."""
    import stages

    def kill(state, step):
        is_in_stage = Path(folder, kill_in).exists()
        if is_in_stage and step == fh.Scope.current().first_step + after_steps:
            os.kill(os.getpid(), signal.SIGKILL)

    def script():
        warnings.simplefilter("always")
        logging.captureWarnings(True)
        logging.basicConfig(
            filename=f"{folder}.log", format="%(levelname)s %(message)s", level="INFO", force=True
        )
        hooks = [fh.tap(kill)] if kill_in else []
        stages.train(folder, 24_000, 1, *hooks)

    child = multiprocessing.get_context("fork").Process(target=script)
    child.start()
    child.join()
    return child.exitcode


def test_the_stages_end_as_the_unbroken_run_does_after_kills_in_each(monkeypatch, capsys):
    import stages

    monkeypatch.setattr(stages, "COOL_DOWN", 0.5)  # Each stage then has about 20 steps.
    torch.optim.AdamW([torch.zeros(1)])  # It imports much of torch, which each child would repeat.
    assert run_stages("whole") == 0
    for stage in stages.STAGES:
        # The first kill leaves only the checkpoint of the start, and the second a later one.
        assert run_stages("cut", stage, after_steps=1) == -signal.SIGKILL
        assert len(saved_steps(f"cut/{stage}")) == 1
        assert run_stages("cut", stage, after_steps=12) == -signal.SIGKILL
        assert len(saved_steps(f"cut/{stage}")) > 1 and not stages.has_ended(f"cut/{stage}")
    assert run_stages("cut") == 0

    for stage in stages.STAGES:
        whole, cut = (load(max(Path(run, stage).glob("checkpoint*"))) for run in ("whole", "cut"))
        for key in ("step", "model", "optimizer", "metrics", "best"):
            assert_same(whole[key], cut[key])
        whole, cut = (load(f"{run}/{stage}/best-val_loss.pt") for run in ("whole", "cut"))
        assert_same(whole["model"], cut["model"])
        whole, cut = (rows_in(f"{run}/{stage}/metrics.jsonl") for run in ("whole", "cut"))
        assert whole == cut
    logged = Path("whole.log").read_text() + Path("cut.log").read_text()
    assert [line for line in logged.splitlines() if not line.startswith("INFO")] == []

    base, cooled, tuned = (stages.read_record(f"cut/{stage}")["metrics"] for stage in stages.STAGES)
    assert 12_000 <= base["tokens"] < 13_000 and 24_000 <= cooled["tokens"] < 25_000
    assert cooled["lr"] < base["lr"] / 10 and cooled["val/loss"] < base["val/loss"]
    assert tuned["val/accuracy"] > 0.7
    stages.report("whole")
    printed = capsys.readouterr().out
    stages.report("cut")
    assert capsys.readouterr().out == printed
