import itertools

import pytest
import torch
from torch import nn

import fnhooks as fh

DATA = list(torch.linspace(-1, 1, 24).reshape(6, 2, 2))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.length = 0
        self.noise = torch.Generator().manual_seed(1)
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        self.calls += 1
        if not self.length:
            self.length, self.table = 2, torch.rand(2)
        return x * self.table + torch.rand(2, generator=self.noise) / self.calls


def new_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), Counting(), nn.Dropout(0.3), nn.Linear(2, 1))
    model[0].requires_grad_(False)
    return fh.State(model, torch.optim.Adam(model.parameters(), 0.1))


def loss(model, batch):
    return model(batch).square().mean()


def every_third(state, batch):
    for part in batch if isinstance(batch, list) else [batch]:
        loss(state.model, part).backward()
    if state.step % 3 == 2:
        state.optimizer.step()
        state.optimizer.zero_grad()


def train(state, step, *hooks, steps=7, **options):
    def edit(state, step):
        state.model[0].requires_grad_(True)
        state.model[2].eval()
        return state, False

    hook = fh.chain(fh.at(3)(edit), *hooks)
    return fh.fit(state, DATA, step, hook, max_steps=steps, **options)


@pytest.mark.parametrize(
    ("cut", "accumulate", "by_hand"), list(itertools.product([2, 4], [1, 2], [False, True]))
)
def test_attributes_unfreezing_and_waiting_gradients_resume_exactly(cut, accumulate, by_hand):
    step = every_third if by_hand else fh.backprop(loss)
    whole = train(new_state(), step, accumulate=accumulate)
    train(new_state(), step, fh.checkpoint("a"), steps=cut, accumulate=accumulate)
    assert bool(torch.load(f"a/checkpoint-{cut:09}.pt")["gradients"]) == by_hand
    resumed = train(new_state(), step, resume="a", accumulate=accumulate)
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))


def test_gradients_that_were_used_are_not_saved_and_an_edit_wins():
    step = fh.backprop(loss)
    train(new_state(), lambda *args: step(*args), fh.checkpoint("a"), steps=2)
    assert not torch.load("a/checkpoint-000000002.pt")["gradients"]
    (state := new_state()).model[2].p = 0.1
    assert train(state, step, resume="a", steps=2).model[2].p == 0.1


def test_a_critic_that_only_the_step_holds_is_refused_after_the_save():
    critic, teacher = nn.Linear(2, 1), nn.BatchNorm1d(2)
    critic_optimizer = torch.optim.SGD(critic.parameters(), 0.1)

    def step(state, batch):
        loss(critic, teacher(batch)).backward()
        critic_optimizer.step()

    with pytest.raises(ValueError, match="changes critic, which"):
        train(new_state(), step, fh.checkpoint("a"))
    assert torch.load("a/checkpoint-000000001.pt")["step"] == 1


def test_a_generator_in_the_loss_is_refused_but_not_the_scaler_of_backprop():
    noise = torch.Generator()
    step = fh.backprop(
        lambda model, batch: loss(model, batch + torch.rand(2, generator=noise)),
        scaler=torch.amp.GradScaler("cpu"),
    )
    with pytest.raises(ValueError, match="changes noise, which"):
        train(new_state(), step, fh.checkpoint("a"))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_is_refused_once_it_steps_in_ones_own_loop():
    state = new_state()
    scheduler = torch.optim.lr_scheduler.StepLR(state.optimizer, 1)

    def loop():
        with fh.running(state, fh.checkpoint("a"), max_steps=9) as run:
            while not run.step():
                if run.state.step == 4:
                    scheduler.step()

    with pytest.raises(ValueError, match="scheduler"):
        loop()
    assert torch.load("a/checkpoint-000000005.pt")["step"] == 5


def test_a_flag_comes_back_beside_an_attribute_that_cannot_be_saved():
    def step(state, batch):
        state.model.latest = [object()]
        state.model.is_warm = state.step > 0

    train(new_state(), step, fh.checkpoint("a"), steps=2)
    assert train(new_state(), step, resume="a", steps=2).model.is_warm is True


def test_a_flag_does_not_come_back_without_the_object_that_was_made_with_it():
    def step(state, batch):
        if not getattr(state.model, "is_open", False):
            state.model.handle, state.model.is_open = object(), True

    train(new_state(), step, fh.checkpoint("a"), steps=2)
    assert train(new_state(), step, resume="a", steps=3).model.handle


def test_a_loss_module_that_counts_its_calls_is_refused():
    annealed = Counting()
    annealed.length, annealed.table, annealed.noise = 2, torch.ones(2), None
    step = fh.backprop(lambda model, batch: loss(model, annealed(batch)))
    with pytest.raises(ValueError, match="changes annealed, which"):
        train(new_state(), step, fh.checkpoint("a"))


def test_accelerates_accumulation_goes_on_where_it_was():
    from accelerate import Accelerator

    def attempt(*hooks, **options):
        state = new_state()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer = accelerator.prepare(state.model, state.optimizer)

        def step(state, batch):
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()

        return train(fh.State(model, optimizer), step, *hooks, **options)

    try:
        whole = attempt()
        attempt(fh.checkpoint("a"), steps=4)
        resumed = attempt(resume="a")
    finally:
        Accelerator(cpu=True, gradient_accumulation_steps=1)  # It is a setting of the process.
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
