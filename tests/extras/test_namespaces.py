"""What a namespace among the extras holds comes back as it was."""

import array
import collections
import math
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same, pause_at, rows_in
from torch import nn

import fnhooks as fh


def assert_resumes_exactly(script, cuts=(2, 3, 7)):
    """`script()` gives a namespace, the data and the step. Each attempt calls it anew."""

    def attempt(*hooks, **options):
        kept, data, step = script()
        state = fh.State(extras={"kept": kept})

        def note(state, batch):
            return seen.append(step(batch))

        fh.fit(state, data, note, fh.chain(*hooks), max_steps=12, **options)

    seen = []
    attempt()
    unbroken = seen.copy()
    seen.clear()
    for cut in cuts:
        attempt(fh.checkpoint("a"), pause_at(cut), resume="a")
    attempt(resume="a")
    assert seen == unbroken


HOLDERS = {
    "namespace": (lambda x: SimpleNamespace(x=x), vars, "x"),
    "dict": (lambda x: {"x": x}, lambda holder: holder, "x"),
    "list": (lambda x: [x], lambda holder: holder, 0),
    "deque": (lambda x: collections.deque([x]), lambda holder: holder, 0),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("make_data", [lambda: [1, 2, 3], lambda: iter([1, 2, 3] * 4)])
def test_a_kept_object_is_filled_and_a_replaced_one_is_replaced(holder, make_data):
    make, items_of, key = HOLDERS[holder]

    def script():
        first = torch.zeros(())
        total = torch.zeros(2, 2)[:, 0]
        kept = SimpleNamespace(hidden=(make(first),), stats=[make(total)])

        def step(batch):
            items = items_of(kept.hidden[0])
            items[key] = (first if batch == 1 else items[key]) + batch
            total.add_(batch)
            return items[key].item(), total.tolist(), items_of(kept.stats[0])[key] is total

        return kept, make_data(), step

    assert_resumes_exactly(script)


def test_swapped_buffers_new_aliases_and_deleted_attributes_come_back():
    def script():
        front = np.zeros(1)
        back = np.ones(1)
        kept = SimpleNamespace(front=front, back=back, warming_up=True)

        def step(batch):
            kept.front, kept.back = kept.back, kept.front
            kept.front += batch
            if vars(kept).pop("warming_up", False):
                kept.one = kept.other = []
            kept.one.append(batch)
            return front.item(), back.item(), len(kept.other)

        return kept, [1, 2, 3], step

    assert_resumes_exactly(script)


def test_a_kept_tensor_or_array_that_has_grown_is_still_the_scripts():
    def script():
        history = torch.zeros(1)
        counts = array.array("i")
        kept = SimpleNamespace(history=history, counts=counts)

        def step(batch):
            history.data = torch.cat([history, torch.tensor([batch])])
            counts.append(batch)
            return history.tolist(), kept.history is history, counts.tolist()

        return kept, [1, 2, 3], step

    assert_resumes_exactly(script)


NEW_VALUES = {
    "Random": (lambda: random.Random(1), lambda x: x.random()),
    "Generator": (lambda: np.random.default_rng(1), lambda x: x.random()),
    "RandomState": (lambda: np.random.RandomState(1), lambda x: x.rand()),
    "torch": (torch.Generator, lambda x: torch.rand((), generator=x).item()),
    "bytearray": (bytearray, lambda x: x.append(1) or len(x)),
    "namespace": (lambda: SimpleNamespace(x=1), lambda x: x.x),
    "scalar": (lambda: np.float64(1), float),
    "parameter": (lambda: nn.Parameter(torch.ones(())), lambda x: x.requires_grad),
}


@pytest.mark.parametrize("name", NEW_VALUES)
def test_a_value_made_in_the_first_step_comes_back_as_its_kind(name):
    make, use = NEW_VALUES[name]

    def script():
        kept = SimpleNamespace(values=None)

        def step(batch):
            kept.values = kept.values or [make()]
            return type(kept.values[0]), use(kept.values[0])

        return kept, [1, 2, 3], step

    assert_resumes_exactly(script)


def test_an_object_that_a_resume_could_not_make_is_refused_unless_one_was_there():
    def train(first, steps):
        kept = SimpleNamespace(net=first)

        def step(state, batch):
            return setattr(kept, "net", nn.Linear(1, 1))

        state = fh.State(extras={"kept": kept})
        fh.fit(state, [1], step, fh.checkpoint("a"), max_steps=steps, resume="a")
        return kept.net

    with pytest.raises(TypeError, match=r"extras\['kept'\]\['net'\].*before fit"):
        train(None, 1)
    saved = train(nn.Linear(1, 1), 1)
    first = nn.Linear(1, 1)
    assert_same(train(first, 1), saved)
    assert first.weight != saved.weight


def test_a_large_namespace_that_the_data_uses_resumes_exactly():
    def script():
        kept = SimpleNamespace(place=0, table=torch.zeros(600_000))

        def endless():
            kept.taken = taken = []
            while True:
                kept.place += 1
                kept.table[0] += kept.place
                taken.append(kept.place)
                yield kept.table[0].item()

        return kept, endless(), lambda batch: (batch, len(kept.taken))

    assert_resumes_exactly(script)


PLACE = SimpleNamespace(index=0)


def counting_in_a_global():
    while True:
        PLACE.index += 1
        yield PLACE.index


def counting_in(place):
    while True:
        place.index += 1
        yield place.index


@pytest.mark.parametrize("make_data", [counting_in_a_global, lambda: counting_in(PLACE)])
def test_a_roll_back_leaves_alone_the_namespace_that_the_data_uses(make_data):
    PLACE.index = 0
    first = torch.zeros(())
    carried = SimpleNamespace(hidden=first)

    def step(state, batch):
        carried.hidden = carried.hidden + (math.nan if batch == 55 else 1)

    is_broken = fh.when(lambda state, step: bool(carried.hidden.isnan()))
    hook = fh.chain(is_broken(fh.roll_back("a")), fh.every(10)(fh.checkpoint("a")))
    state = fh.State(nn.Linear(1, 1), extras={"place": PLACE, "carried": carried})
    state = fh.fit(state, make_data(), step, hook, max_steps=90)
    assert (state.metrics["roll_backs"], PLACE.index, carried.hidden, first) == (1, 90, 65, 0)


def test_a_roll_back_lets_a_scheduler_and_a_generator_in_a_namespace_go_on():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    kept = SimpleNamespace(schedulers=[scheduler], noise=random.Random(0), count=0)
    draws = set()

    def step(state, batch):
        optimizer.step()
        scheduler.step()
        draws.add(kept.noise.random())
        kept.count += 1

    hook = fh.chain(fh.at(55)(fh.roll_back("a")), fh.every(10)(fh.checkpoint("a")))
    fh.fit(fh.State(model, optimizer, extras={"kept": kept}), range(60), step, hook)
    assert (scheduler.last_epoch, len(draws), kept.count) == (60, 60, 35)


def test_notes_follow_their_hooks_to_another_order_and_another_path():
    def hooks(root):
        return [
            fh.every(2)(fh.checkpoint(f"{root}/often")),
            fh.every(3)(fh.checkpoint(f"{root}/seldom")),
            fh.every(4)(fh.log(fh.jsonl(f"{root}/short/log.jsonl"))),
            fh.every(10)(fh.log(fh.jsonl(f"{root}/long/log.jsonl"))),
        ]

    def train(root, hooks):

        def step(state, batch):
            return batch

        fh.fit(fh.State(), range(10), step, fh.chain(*hooks), resume=f"{root}/often")

    train("unmoved", [*hooks("unmoved"), pause_at(7)])
    train("unmoved", hooks("unmoved"))
    train("old", [*hooks("old"), pause_at(7)])
    shutil.move("old", "new")
    train("new", [fh.every(99)(fh.checkpoint("added")), *reversed(hooks("new"))])
    for name in ("short", "long"):
        assert rows_in(f"new/{name}/log.jsonl") == rows_in(f"unmoved/{name}/log.jsonl")
    saves = torch.load(max(Path("new/often").glob("*.pt")))["notes"]["saves"]
    asked = {path.rpartition("/")[2]: note["asked"] for path, note in saves.items()}
    assert asked == {"often": [8, 10], "seldom": [6, 9], "added": []}


class Tally(list):
    total = 0


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda kept: setattr(kept, "net", nn.Sequential(nn.Dropout(0.5))), r"'net'.*0\.p"),
        (lambda kept: setattr(kept, "net", nn.Sequential(nn.ReLU())), "'net'.*class"),
        (lambda kept: setattr(kept.tally, "total", 1), "'tally'.*total"),
        (lambda kept: kept.seen.update({np.int64(1): 0}), "'seen'.*NumPy"),
        (lambda kept: kept.seen.update({0: {(1, np.int64(1))}}), "'seen'.*NumPy"),
    ],
)
def test_what_would_come_back_changed_is_refused_before_the_second_step(change, word):
    kept = SimpleNamespace(net=nn.Sequential(nn.Dropout(0.1)), tally=Tally(), seen={})
    steps = []

    def step(state, batch):
        steps.append(change(kept))

    with pytest.raises(TypeError, match=word):
        fh.fit(fh.State(extras={"kept": kept}), range(9), step, fh.every(5)(fh.checkpoint("a")))
    assert len(steps) == 1


def test_a_run_that_never_saves_does_not_copy_a_namespace_that_the_data_does_not_use():
    class Asked:
        times = 0
        load_state_dict = print

        def state_dict(self):
            Asked.times += 1
            return {}

    state = fh.State(extras={"kept": SimpleNamespace(asked=Asked())})
    fh.fit(state, [1, 2], lambda *_: None, max_epochs=3)
    assert Asked.times == 0
