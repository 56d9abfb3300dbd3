"""The engine alone, with none of the layers."""

import math

from support import Clock as FakeClock
from support import noting, pause_at

import fnhooks as fh
from fnhooks.engine import opening, phases, results
from fnhooks.engine.clock import Clock
from fnhooks.engine.ranks import World
from fnhooks.engine.runtime import EpochBoundary, Limits, Runtime
from fnhooks.state import Stop


class Listed:
    def __init__(self, items, look_ahead=lambda: None):
        self.items, self.steps_per_epoch, self.taken = items, len(items), 0
        self.look_ahead = look_ahead

    def steps_until(self, epochs):
        return epochs * len(self.items) - self.taken

    def seek(self):
        pass

    def take(self):
        self.taken += 1
        self.at_epoch_boundary = self.taken % len(self.items) == 0
        return self.items[(self.taken - 1) % len(self.items)]

    def ends_epoch(self):
        self.look_ahead()
        return EpochBoundary(self.taken // len(self.items))


def drive(hook, data, epochs, clock=None, step=lambda batch: batch, world=None):
    run = Runtime(fh.State(), Limits(math.inf, epochs), Clock(clock or FakeClock()))
    phases.enter(run, world or World())
    opening.open_hooks(run, hook)
    phases.take_data(run, data)
    for batch in phases.batches(run, data):
        phases.step(run, results.of_step(step(batch)))
    phases.close(run, None)
    return run.state


def test_it_runs_hooks_over_a_list():
    seen = []
    watch = noting(seen, lambda state: (state.step, state.epoch, state.batch, state.max_steps))
    state = drive((fh.at_start | fh.every_epoch() | fh.at(4))(watch), Listed([7, 8, 9]), epochs=2)
    assert seen == [(0, 0, None, 6), (3, 1, 9, 6), (4, 1, 7, 6), (6, 2, 9, 6)]
    assert (state.metrics, state.stop_reason) == ({"loss": 9}, "reached max_epochs=2")


def test_it_agrees_on_stopping_through_the_function_that_it_is_given():
    def exchange(value, topic):
        return [value, Stop(False, "the other rank") if value else None]

    state = drive(pause_at(2), Listed([7, 8, 9]), epochs=2, world=World(0, 2, exchange))
    assert (state.step, state.paused, state.stop_reason) == (2, False, "the other rank")


def test_the_look_ahead_counts_as_waiting_for_data():
    clock, seen = FakeClock(), []
    clock.now = 1000.0
    data = Listed([7, 8], look_ahead=lambda: clock.takes(5)(None, None))
    hook = fh.chain(noting(seen, lambda state: state.timing), fh.tap(clock.takes(100)))
    state = drive(hook, data, 1, clock, step=lambda batch: clock.takes(1)(None, None))
    assert seen == [fh.Timing(1, 1, 0, 0), fh.Timing(107, 1, 5, 100)]
    assert state.timing == fh.Timing(207, 1, 5, 200)
