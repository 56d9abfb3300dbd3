import collections
import enum
import errno
import math
import os
import random
import resource
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    assert_same,
    count_up,
    counter_state,
    crash_at,
    echo,
    end_at,
    finish,
    idle,
    load,
    mse,
    network,
    new_state,
    noting,
    pause_at,
    run,
    saved_steps,
    scripted,
    shuffled,
    start,
    wait_for,
)
from torch import nn

import fnhooks as fh
from fnhooks.checkpoints.storage import files


def count(hook, steps, **options):
    return run(hook, steps, step=count_up, state=counter_state(), **options)


def path(step, folder="a"):
    return Path(folder, f"checkpoint-{step:09d}.pt")


def weight_in(file):
    return load(file)["model"]["weight"].item()


@pytest.mark.parametrize(
    ("trigger", "options", "expected"),
    [
        (fh.every(2), {}, [4, 6, 7]),
        (fh.every(2), {"keep": None, "final": False}, [2, 4, 6]),
        (fh.every(100), {}, [7]),
        (fh.at(0) | fh.at_end, {"final": False}, [0, 7]),
    ],
)
@pytest.mark.parametrize("background", [False, True])
def test_which_checkpoints_are_kept(trigger, options, expected, background):
    saved = []
    count(trigger(fh.checkpoint("a", on_saved=saved.append, background=background, **options)), 7)
    assert sorted(os.listdir("a")) == [path(step).name for step in expected]
    assert [weight_in(path(step)) for step in expected] == expected
    assert len(set(saved)) == len(saved) and saved[-1] == path(expected[-1]).absolute()


def test_pruning_spares_best_files_strangers_and_the_folder_resumed_from():
    count(fh.checkpoint("a"), 3)
    Path("b").mkdir()
    strangers = ["checkpoint-1.pt", "checkpoint-000000001.pt.bak", "notes.tmp"]
    for name in [*strangers, ".checkpoint-000000002.pt.fnhooks-tmp"]:
        Path("b", name).touch()
    best = fh.evaluate(lambda model: 1), fh.save_best("b", "val/loss", mode="min")
    count(fh.chain(*best, fh.checkpoint("b", keep=1)), 6, resume="a")
    assert set(os.listdir("b")) == {*strangers, "best-val_loss.pt", path(6).name}
    assert saved_steps("a") == [1, 2, 3]


def test_a_run_does_not_mix_its_checkpoints_with_others():
    state = run(fh.checkpoint("a"), 3)
    other = run(fh.checkpoint("b"), 4)
    for options in ({}, {"resume": "b"}, {"resume": path(2)}, {"state": other}):
        with pytest.raises(FileExistsError, match="resume="):
            run(fh.checkpoint("a"), 9, **options)
    assert saved_steps("a") == [1, 2, 3]
    run(fh.checkpoint("a"), 4, state=state)
    run(fh.checkpoint("a"), 5, resume=path(4))
    assert saved_steps("a") == [3, 4, 5]


def test_only_a_folder_that_the_run_saves_to_may_be_missing():
    with pytest.raises(FileNotFoundError, match="nothing"):
        run(fh.chain(), 2, resume="nothing")
    assert run(fh.checkpoint("nothing"), 2, resume="nothing").step == 2
    with pytest.raises(FileNotFoundError, match=r"nothing\.pt"):
        run(fh.chain(), 2, resume="nothing.pt")


def test_an_unwritable_folder_is_found_at_the_start():
    Path("file").touch()
    with pytest.raises(OSError, match="writable directory"):
        run(fh.every(99)(fh.checkpoint("file/a")), 1, step=lambda state, batch: 1 / 0)


def test_a_second_live_run_is_refused_and_a_killed_one_leaves_no_lock():
    code = """
import time, support as s, fnhooks as fh
wait = fh.at(2)(fh.tap(lambda state, step: time.sleep(200)))
s.run(fh.chain(fh.checkpoint("a"), wait), 5, s.shuffled(num_workers=1))
"""
    child = start("-c", code)
    try:
        wait_for(path(1).exists, child)
        with pytest.raises(RuntimeError, match="another live run"):
            run(fh.checkpoint("a"), 3, shuffled(), resume="a")
        child.kill()  # Its loader worker lives on for a while.
        child.wait()
        assert run(fh.checkpoint("a"), 3, shuffled(), resume="a").step == 3
    finally:
        os.killpg(child.pid, signal.SIGKILL)
        child.communicate()


def test_a_second_run_in_the_same_process_is_refused():
    with fh.running(fh.State(), fh.checkpoint("a")), pytest.raises(RuntimeError, match="another"):
        run(fh.checkpoint("a"), 1)


def test_damage_falls_back_and_never_starts_from_zero():
    count(fh.every(2)(fh.checkpoint("a")), 4)
    os.truncate(path(4), path(4).stat().st_size // 2)
    with pytest.warns(UserWarning, match=path(4).name):
        count(fh.chain(noting(seen := []), fh.checkpoint("a", keep=1)), 3, resume="a")
    assert seen == [3] and saved_steps("a") == [3, 4]
    with pytest.raises(fh.DamagedFile):
        count(fh.chain(), 5, resume=path(4))
    os.truncate(path(3), 0)
    with pytest.warns(UserWarning), pytest.raises(fh.DamagedFile, match="every checkpoint"):
        count(fh.chain(), 5, resume="a")


def test_any_flipped_bit_and_any_truncation_is_found():
    count(fh.checkpoint("a"), 1)
    whole, chance = path(1).read_bytes(), random.Random(0)
    places = [*range(len(whole) - 60, len(whole)), *chance.sample(range(len(whole)), 400)]
    for place in places:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << chance.randrange(8)
        for damaged in (flipped, whole[:place]):
            path(1).write_bytes(damaged)
            with pytest.raises(fh.DamagedFile):
                files.read(path(1))


def test_a_sound_file_that_does_not_fit_is_an_error_and_loads_nothing():
    fh.fit(new_state(), shuffled(), fh.backprop(mse), fh.checkpoint("a"))
    model = network()
    model[3] = nn.Linear(8, 2)
    before = model[0].weight.clone()
    for optimizer, message in (
        (torch.optim.Adam(model.parameters()), r"3\.weight has shape \[1, 8\], not \[2, 8\]"),
        (torch.optim.SGD(model.parameters()), "is Adam, not SGD"),
        (torch.optim.Adam(model[0].parameters()), "once_reached"),
        (None, "for the optimizer"),
    ):
        with pytest.raises(ValueError, match=f"sound but does not fit.*{message}"):
            run(fh.chain(), 9, state=fh.State(model, optimizer), resume="a")
    assert model[0].weight.equal(before)


def test_a_newer_format_is_an_error_and_an_edited_file_loads():
    count(fh.checkpoint("a"), 2)
    torch.save(load(path(2)) | {"model": {"weight": torch.full((1, 1), 40.0)}}, path(2))
    assert count(fh.chain(), 4, resume="a").model.weight == 42
    torch.save(load(path(2)) | {"format": 4}, path(2))
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        count(fh.chain(), 4, resume="a")


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_surfaces_and_the_last_checkpoint_stays(background):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(state, step):
        wait_for(path(2).exists)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))

    hook = fh.every(2)(fh.checkpoint("a", keep=1, background=background))
    try:
        with pytest.raises(OSError) as raised:
            count(fh.chain(hook, fh.at(4)(fh.tap(fill))), 9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert os.listdir("a") == [path(2).name] and weight_in(path(2)) == 2


def test_nan_leaves_the_last_good_checkpoint():
    with pytest.raises(FloatingPointError):
        run(fh.chain(fh.checkpoint("a", keep=1), fh.fail_on_nan()), 20, [1] * 16 + [math.nan], echo)
    assert saved_steps("a") == [16]


def test_a_background_save_holds_its_own_step_and_is_the_only_one_in_flight():
    trained_on, seen = threading.Event(), []

    def slow(file):
        assert trained_on.wait(60)
        seen.append((weight_in(file), saved_steps("a")))

    hook = fh.every(3)(fh.checkpoint("a", background=True, on_saved=slow))
    count(fh.chain(hook, fh.at(5)(fh.tap(lambda state, step: trained_on.set()))), 6)
    assert seen == [(3, [3]), (6, [3, 6])]


def test_a_background_error_surfaces_at_a_later_step():
    hook = fh.at(1)(fh.checkpoint("a", background=True, on_saved=lambda file: 1 / 0))
    with pytest.raises(ZeroDivisionError, match="raised in checkpoint"):
        run(hook, 10**9)


def test_kills_during_saves_lose_nothing():
    out, _ = finish(start(ROOT / "benchmarks" / "kills.py", "--kills", 12))
    assert "12 kills" in out and "equal to the unbroken run" in out


def test_the_file_opens_without_fnhooks_and_has_plain_names():
    class Outer(nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.module, self.child = nn.Linear(1, 1), wrap(nn.BatchNorm1d(2))

    def wrapped():
        return torch.compile(nn.DataParallel(Outer(lambda m: nn.DataParallel(torch.compile(m)))))

    state = run(fh.checkpoint("a"), 1, state=fh.State(wrapped()))
    plain = Outer(lambda module: module)
    plain.load_state_dict(load(path(1))["model"])
    assert b"fnhooks." not in path(1).read_bytes() and load(path(1))["format"] == 3
    for other in (wrapped(), Outer(lambda module: module)):
        fh.load_weights(path(1), other)
        assert_same(list(other.parameters()), list(state.model.parameters()))


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(
    "value",
    [
        b"",
        frozenset({1}),
        range(3),
        Path("x"),
        np.float32(0.1),
        np.arange(6).reshape(2, 3),
        np.array(["a"]),
        collections.deque([1], maxlen=4),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aa"),
        {(1, 2): {3}, None: [2**70, torch.float16]},
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_values_come_back_as_they_were(value):
    run(fh.checkpoint("a"), 1, state=fh.State(extras={"h": Holder(value)}))
    assert load(path(1))["step"] == 1
    run(fh.chain(), 1, state=fh.State(extras={"h": (holder := Holder())}), resume="a")
    assert repr(holder.value) == repr(value)


@pytest.mark.parametrize(
    "value", [object(), enum.IntEnum("E", "a").a, collections.namedtuple("P", "x")(1), print]
)
def test_what_could_not_be_loaded_is_refused_with_its_key(value):
    hook = fh.chain(fh.checkpoint("a"), lambda state, step: (state.remember("k", [value]), False))
    with pytest.raises(TypeError, match=r"cannot save memory\['k'\]\[0\]"):
        run(hook, 1)
    assert os.listdir("a") == []


def test_only_numbers_and_text_are_saved_of_the_metrics_and_no_batch():
    metrics = {"n": np.float32(2), "t": torch.tensor(1.0), "s": "text", "logits": torch.ones(2)}
    run(fh.checkpoint("a"), 1, [object()], lambda state, batch: metrics | {"o": batch})
    assert run(fh.chain(), 1, [0], resume="a").metrics == {"n": 2, "t": 1, "s": "text"}


def test_a_file_from_a_gpu_loads_on_a_cpu(monkeypatch):
    with monkeypatch.context() as patch:  # The device's name is all that differs in such a file.
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        count(fh.checkpoint("a"), 2)
    assert b"cuda:0" in path(2).read_bytes()
    assert count(fh.chain(), 3, resume="a").model.weight == 3


def test_named_models_and_optimizers_resume_and_load_by_name():
    def gan():
        models = {"g": network(), "d": nn.Linear(2, 2)}
        return fh.State(models, {k: torch.optim.SGD(m.parameters()) for k, m in models.items()})

    state = run(fh.checkpoint("a"), 1, state=gan())
    assert_same(run(fh.chain(), 1, state=gan(), resume="a").model, state.model)
    fh.load_weights(path(1), one := network(), name="g")
    assert_same(one, state.model["g"])
    with pytest.raises(ValueError, match=r"holds \['d', 'g'\]"):
        fh.load_weights(path(1), one)


def test_load_weights_can_allow_for_a_new_head():
    state = run(fh.checkpoint("a"), 1, state=new_state())
    body = network()[:2]
    with pytest.raises(ValueError, match=r"3\.weight is not in the model"):
        fh.load_weights(path(1), body)
    fh.load_weights(path(1), body, strict=False)
    assert_same(body[0], state.model[0])


def judged(values, mode="min", trigger=fh.chain, folder="a", **options):
    hooks = scripted("val/acc", values), fh.save_best(folder, "val/acc", mode=mode, **options)
    return trigger(*hooks)


BEST = Path("a/best-val_acc.pt")


def test_the_best_file_holds_the_weights_that_were_judged():
    spoil = fh.tap(lambda state, step: state.model.weight.data.add_(100))
    count(fh.chain(judged([3, 1, math.nan, 1], on_saved=(saved := []).append), fh.at(2)(spoil)), 4)
    assert os.listdir("a") == [BEST.name] and saved == [BEST.absolute()] * 2
    assert (weight_in(BEST), load(BEST)["value"], load(BEST)["step"]) == (2, 1, 2)


def test_a_metrics_name_never_leaves_the_folder():
    run(fh.chain(scripted("../../x", [1]), fh.save_best("a/b", "../../x", mode="min")), 1)
    assert [str(file) for file in Path().rglob("*.pt")] == ["a/b/best-.._.._x.pt"]


def test_weights_are_never_stored_under_an_earlier_value():
    late = fh.at(2)(fh.save_best("a", "val/acc", mode="min"))
    with pytest.raises(ValueError, match="recorded at step 1"):
        count(fh.chain(fh.at(1)(scripted("val/acc", [1])), late), 2)
    assert not BEST.exists()


def test_the_best_survives_a_resume():
    hook = fh.chain(judged({2: 0.9, 4: 0.7}, "max", fh.every(2)), fh.checkpoint("a"))
    count(hook, 2)
    before = BEST.stat()
    assert count(hook, 4, resume="a").best == {"val/acc": (0.9, 2)}
    assert (BEST.stat().st_ino, BEST.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_best_file_newer_than_the_checkpoint_yields_only_to_a_better_value():
    with pytest.raises(ZeroDivisionError):
        count(fh.chain(judged([5, 1, 1]), fh.at(1)(fh.checkpoint("a")), crash_at(3)), 9)
    count(judged([5, 4, 3]), 3, resume="a")
    assert load(BEST)["value"] == 1
    count(judged([5, 4, 0]), 3, resume="a")
    assert (load(BEST)["value"], weight_in(BEST)) == (0, 3)


def test_a_fresh_run_sets_an_older_best_file_aside_and_a_continued_one_does_not():
    count(judged([1]), 1)
    with pytest.warns(UserWarning, match="another run"):
        state = count(judged([5, 4]), 1)
    run(judged([5, 4]), 2, state=state)
    assert {f.name: load(f)["value"] for f in Path("a").iterdir()} == {
        BEST.name: 4,
        "best-val_acc.1.pt": 1,
    }


@pytest.mark.parametrize(("stopper", "limit"), [(fh.chain(), 4), (end_at(4), 9)])
def test_restoring_the_best_does_not_enter_the_checkpoint(stopper, limit):
    closing = fh.at_end(fh.restore_best("a", "val/acc"), saver := fh.checkpoint("a"))
    state = count(fh.chain(judged([3, 1, 2, 2]), closing, fh.every(3)(saver), stopper), limit)
    assert (state.model.weight, weight_in(path(4))) == (2, 4)


def test_a_closing_evaluation_can_be_the_best():
    hook = judged({2: 2, 3: 1}, trigger=fh.every(2) | fh.at_end)
    state = count(fh.chain(hook, fh.at_end(fh.restore_best("a", "val/acc"))), 3)
    assert state.model.weight == weight_in(BEST) == 3


def test_restoring_without_a_best_file_says_what_there_is():
    with pytest.raises(FileNotFoundError, match=r"\['val/acc'\]"):
        count(fh.chain(judged([1]), fh.at_end(fh.restore_best("a", "val/ac"))), 1)
    with pytest.raises(ValueError, match="load_weights"):
        count(fh.chain(), 1, resume=BEST)


def test_ema_is_judged_saved_and_resumed_without_touching_the_model():
    def hook(*others):
        judge = fh.evaluate(lambda model: model.weight, model="ema")
        return fh.chain(
            fh.ema(0.5), judge, fh.save_best("a", "val/loss", mode="max", model="ema"), *others
        )

    count(hook(fh.checkpoint("a"), pause_at(2)), 3)
    state = count(hook(), 3, resume="a")
    assert (state.metrics["val/loss"], state.model.weight) == (2.25, 3)
    assert weight_in("a/best-val_loss.pt") == 2.25
    fh.load_weights(path(2), model := counter_state().model, name="ema")
    assert model.weight == 1.5
    assert run(fh.ema(0.5), 4, step=idle, state=state).extras["ema"].module.weight == 2.625


def test_an_ema_added_on_a_resume_starts_from_the_loaded_weights():
    count(fh.checkpoint("a"), 5)
    with pytest.warns(UserWarning, match="does not hold 'ema'"):
        state = count(fh.every(100)(fh.ema(0.5)), 6, resume="a")
    assert state.extras["ema"].module.weight == 5


def test_a_buffer_of_another_shape_is_found_before_anything_is_loaded():
    def model(size):
        return nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(size, affine=False))

    run(fh.checkpoint("a"), 1, state=fh.State(model(2)))
    before = (other := model(3))[0].weight.clone()
    with pytest.raises(ValueError, match=r"running_mean has shape \[2\], not \[3\]"):
        fh.load_weights(path(1), other)
    assert other[0].weight.equal(before)


def test_a_checkpoint_is_written_front_to_back():
    os.mkdir("a")

    def pipe_in_place(state, step):  # A pipe refuses a seek, as a bucket's mount does.
        os.mkfifo(temporary := f"a/.{path(1).name}.fnhooks-tmp")
        copying.append(
            threading.Thread(
                target=lambda: Path("copy.pt").write_bytes(Path(temporary).read_bytes())
            )
        )
        copying[0].start()

    copying = []
    count(fh.chain(fh.tap(pipe_in_place), fh.checkpoint("a")), 1)
    copying[0].join()
    assert files.read(Path("copy.pt"))["step"] == 1


def fold(values, *hooks, **options):
    closing = fh.at_end(fh.restore_best("a", "val/acc"))
    return count(fh.chain(judged(values), closing, *hooks), len(values), **options)


def test_a_run_never_takes_another_runs_best_for_its_own():
    fold([0.1, 0.2], resume="a")
    with pytest.raises(FileNotFoundError, match=r"from another run.*load_weights"):
        fold([math.nan], resume="a")
    with pytest.warns(UserWarning, match="another run"):
        assert fold([0.6, 0.5], resume="a").model.weight == 2
    assert count(fh.at_end(fh.restore_best("a", "val/acc")), 5).model.weight == 2


def test_a_branch_inherits_the_best_of_its_past_but_not_of_its_parents_future():
    count(fh.chain(judged([3, 1, 2]), fh.checkpoint("a")), 3)
    closing = fh.at_end(fh.restore_best("b", "val/acc"))
    hook = fh.chain(judged([9] * 5, folder="b"), closing, fh.checkpoint("b"))
    assert count(hook, 5, resume="a").model.weight == 2
    with pytest.warns(UserWarning, match=r"another run|does not hold this run's best"):
        assert fold([3, 9, 2.5], resume=path(1)).model.weight == 3
    assert weight_in("a/best-val_acc.1.pt") == 2


def test_checkpoints_may_be_moved_away_behind_links():
    count(fh.checkpoint("a"), 3)
    for step in (2, 3):
        path(step).symlink_to(path(step).rename(f"moved-{step}").absolute())
    os.unlink("moved-3")
    with pytest.warns(UserWarning, match="it has gone"):
        count(fh.chain(noting(seen := []), fh.checkpoint("a", keep=1)), 4, resume="a")
    assert (seen, saved_steps("a"), weight_in("moved-2")) == ([3, 4], [4], 2)
    Path("b").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match="leads nowhere"):
        count(fh.chain(), 4, resume="b")


def test_save_best_says_what_it_did(caplog):
    with caplog.at_level("INFO", "fnhooks"):
        count(judged([1, 2]), 2)
    assert caplog.messages == [
        f"fnhooks: saved {BEST.absolute()}, with val/acc=1 of step 1",
        "fnhooks: val/acc=2 is not better",
    ]


def test_a_state_dict_need_not_be_a_dict():
    class Drawing:
        def __init__(self, value):
            self.generator = torch.Generator().manual_seed(value)
            self.state_dict, self.load_state_dict = (
                self.generator.get_state,
                self.generator.set_state,
            )

    run(fh.checkpoint("a"), 1, state=fh.State(extras={"g": Drawing(5)}))
    state = run(fh.chain(), 2, state=fh.State(extras={"g": Drawing(6)}), resume="a")
    assert state.extras["g"].generator.initial_seed() == 5


@pytest.mark.skipif(sys.platform != "linux", reason="it counts one thread's page faults")
def test_the_first_background_save_finds_its_memory_ready():
    def faults(*_):
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

    model, seen = nn.ParameterList([torch.ones(2**24)]), []
    note = fh.at([2, 3])(noting(seen, faults))
    run(
        fh.chain(fh.at(2)(fh.checkpoint("a", background=True, final=False)), note),
        3,
        state=fh.State(model),
    )
    assert seen[1] - seen[0] < 2**26 / resource.getpagesize() / 10
    assert load("a/checkpoint-000000002.pt")["model"]["0"].equal(model[0])
