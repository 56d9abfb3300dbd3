"""Objects that a namespace shares with the state, or with each other, are one after a resume."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
from support import assert_same, pause_at
from torch import nn

import fnhooks as fh


class Batches:
    """Data that a resume replays, after it has loaded the namespaces of the epoch's start."""

    def __iter__(self):
        return iter(torch.linspace(-1, 1, 36).reshape(6, 2, 3))


@pytest.fixture(params=[Batches(), list(Batches())], ids=["replayed", "in memory"])
def assert_resumes_exactly(request):
    """`script(model, optimizer)` gives the extras, the loss and a hook."""

    def attempt(script, *hooks, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        extras, loss, hook = script(model, optimizer)
        state = fh.State(model, optimizer, extras=extras)
        hook = fh.chain(hook, *hooks)
        fh.fit(state, request.param, fh.backprop(loss), hook, max_steps=16, **options)
        return model

    def check(script):
        for cut in (2, 5, 6, 7, 10, 13):
            attempt(script, fh.checkpoint("a"), pause_at(cut), resume="a")
        assert_same(attempt(script, resume="a"), attempt(script))

    return check


def calling(function):
    return fh.tap(lambda state, step: function())


def test_what_once_reached_makes_is_filled_in_place(assert_resumes_exactly):
    def script(model, optimizer):
        kept = SimpleNamespace(scale=torch.ones(()))
        other_names = {"total": torch.zeros(())}

        def add():
            kept.scale = nn.Parameter(torch.ones(()))
            optimizer.add_param_group({"params": [kept.scale]})
            kept.total = other_names["total"] = torch.zeros(())

        def loss(model, x):
            target = other_names["total"].add_(1 if "total" in vars(kept) else 0)
            return (model(x) * kept.scale - target).square().mean()

        return {"kept": kept}, loss, fh.once_reached(3)(calling(add))

    assert_resumes_exactly(script)


def test_once_reached_does_not_make_the_steps_values_count_as_kept(assert_resumes_exactly):
    def script(model, optimizer):
        first = torch.ones(2, 1)
        kept = SimpleNamespace(hidden=first)

        def loss(model, x):
            output = model(x) + kept.hidden + first
            kept.hidden = output.detach() / 4
            return output.square().mean()

        return {"kept": kept}, loss, fh.once_reached(5)(calling(lambda: None))

    assert_resumes_exactly(script)


MAKE_LATENT = {
    "tensor": lambda: torch.randn(3, requires_grad=True),
    "module": lambda: nn.Linear(3, 3),
}


@pytest.mark.parametrize("latent", MAKE_LATENT)
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_replaced_optimizer_steps_what_was_replaced_with_it(
    assert_resumes_exactly, latent, optimizer_first
):
    def script(model, optimizer):
        kept = SimpleNamespace()
        tools = SimpleNamespace()

        def restart():
            kept.z = MAKE_LATENT[latent]()
            parameters = [kept.z] if latent == "tensor" else kept.z.parameters()
            tools.optimizer = torch.optim.Adam(parameters, 0.1)
            tools.scheduler = torch.optim.lr_scheduler.ExponentialLR(tools.optimizer, 0.5)

        def shifted(x):
            return x + kept.z if latent == "tensor" else kept.z(x)

        def loss(model, x):
            tools.optimizer.zero_grad()
            shifted(x).square().mean().backward()
            tools.optimizer.step()
            tools.scheduler.step()
            return model(shifted(x).detach()).square().mean()

        restart()
        extras = (
            {"tools": tools, "kept": kept} if optimizer_first else {"kept": kept, "tools": tools}
        )
        return extras, loss, fh.every(4)(calling(restart))

    assert_resumes_exactly(script)


@pytest.mark.parametrize("first", [lambda model: model, copy.deepcopy])
def test_a_replaced_module_keeps_its_modes_and_leaves_the_model_alone(
    assert_resumes_exactly, first
):
    def script(model, optimizer):
        unrelated = torch.zeros(1, requires_grad=True)
        kept = SimpleNamespace(teacher=first(model), optimizer=torch.optim.SGD([unrelated], 0.1))

        def renew():
            kept.teacher = copy.deepcopy(model).double().eval().requires_grad_(False)
            kept.optimizer = torch.optim.SGD([unrelated], 0.1)

        def loss(model, x):
            target = kept.teacher(x.to(kept.teacher[1].weight.dtype))
            offset = 1 if target.requires_grad else 2
            return (model(x) - target.detach() + offset).square().mean()

        return {"kept": kept}, loss, fh.every(4)(calling(renew))

    assert_resumes_exactly(script)


class Average:
    def __init__(self, model, lock):
        self.layers = (model[1],)
        self.lock = lock
        self.total = 0.0

    def update(self):
        self.total += self.layers[0].bias.item()
        return self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("make_lock", [lambda: None, threading.Lock])
def test_a_replaced_object_still_holds_the_model(assert_resumes_exactly, make_lock):
    def script(model, optimizer):
        kept = SimpleNamespace()

        def renew():
            kept.average = Average(model, make_lock())

        def loss(model, x):
            return (model(x) - kept.average.update()).square().mean()

        renew()
        return {"kept": kept}, loss, fh.every(4)(calling(renew))

    assert_resumes_exactly(script)


@pytest.mark.parametrize("owner", ["model", "optimizer", "extra", "namespace"])
def test_a_learned_first_state_comes_back_as_that_parameter(assert_resumes_exactly, owner):
    def script(model, optimizer):
        holder = model if owner == "model" else nn.Module()
        holder.first = nn.Parameter(torch.ones(2, 1))
        kept = SimpleNamespace(hidden=torch.zeros(2, 1))
        extras = {"kept": kept}
        if owner == "namespace":
            kept.holder = holder
        else:
            optimizer.add_param_group({"params": [holder.first]})
        if owner == "extra":
            extras["holder"] = holder

        def loss(model, x):
            if owner == "namespace":
                holder.first.data += 1
            output = model(x) + kept.hidden / 2
            kept.hidden = output.detach()
            return output.square().mean()

        return (
            extras,
            loss,
            fh.every_epoch()(calling(lambda: setattr(kept, "hidden", holder.first))),
        )

    assert_resumes_exactly(script)


def test_two_slots_of_a_kept_module_both_come_back_as_the_models_layer(assert_resumes_exactly):
    def script(model, optimizer):
        kept = SimpleNamespace(heads=nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]))

        def share():
            kept.heads[0] = kept.heads[1] = model[1]

        def loss(model, x):
            return (model(x) + kept.heads[0](x) + kept.heads[1](x) - 1).square().mean()

        return {"kept": kept}, loss, fh.at(3)(calling(share))

    assert_resumes_exactly(script)


class AnyLength(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("values", torch.ones(length))

    def load_state_dict(self, state_dict):
        self.values = state_dict["values"]


def resumed_after_replacing(make):
    for steps in (1, 2):
        kept = SimpleNamespace(value=make(1))
        hook = fh.chain(fh.at(1)(calling(lambda k=kept: setattr(k, "value", make(2)))))
        hook = fh.chain(hook, fh.checkpoint("a"))
        state = fh.State(extras={"kept": kept})
        fh.fit(state, [1], lambda state, batch: None, hook, max_steps=steps, resume="a")
    return kept.value


@pytest.mark.parametrize(
    "make",
    [lambda n: nn.Linear(1, n), lambda n: torch.optim.SGD([torch.ones(1) for _ in range(n)], 1)],
)
def test_a_replacement_of_another_shape_is_refused_at_the_save(make):
    with pytest.raises(TypeError, match=r"cannot save extras\['kept'\]\['value'\].*shape"):
        resumed_after_replacing(make)


def test_a_replacement_of_another_shape_is_saved_if_the_first_can_load_it():
    assert len(resumed_after_replacing(AnyLength).values) == 2
