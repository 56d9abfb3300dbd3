"""CPU time of a step that does nothing, with k hooks on periods 1000, 1001, ..., in five loops."""

import functools
import logging
import statistics
import tempfile
import time
import warnings

import lightning
import pytorch_pfn_extras as ppe
import torch
from ignite.engine import Engine, Events
from measuring import interleaved, report, spread

import fnhooks as fh


def nothing(*_):
    return None


def hand_written(periods, steps):
    def loop():
        for step, batch in enumerate(range(steps), 1):
            nothing(batch)
            for period in periods:
                if step % period == 0:
                    nothing(step)

    return loop


def fnhooks(periods, steps):
    def plain(state, step):
        return state, False

    hook = fh.chain(*(plain if period == 1 else fh.every(period)(plain) for period in periods))
    return lambda: fh.fit(fh.State(), range(steps), nothing, hook)


def ignite(periods, steps):
    engine = Engine(lambda engine, batch: None)
    for period in periods:
        event = Events.ITERATION_COMPLETED
        engine.add_event_handler(event if period == 1 else event(every=period), lambda: None)
    return lambda: engine.run(range(steps))


def pfn_extras(periods, steps):
    manager = ppe.training.ExtensionsManager(
        {}, {}, 1, iters_per_epoch=steps, out_dir=tempfile.gettempdir()
    )
    for number, period in enumerate(periods):
        manager.extend(lambda manager: None, name=str(number), trigger=(period, "iteration"))

    def loop():
        for batch in range(steps):
            with manager.run_iteration():
                nothing(batch)

    return loop


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        return None

    def configure_optimizers(self):
        return None


class Periodic(lightning.Callback):
    def __init__(self, period):
        self.period = period

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % self.period == 0:
            nothing()


def pytorch_lightning(periods, steps):
    callbacks = list(map(Periodic, periods))
    trainer = lightning.Trainer(
        max_epochs=1, barebones=True, accelerator="cpu", callbacks=callbacks
    )
    return lambda: trainer.fit(Module(), range(steps))


# Slower loops take fewer steps, but enough to make their start-up small.
LOOPS = {
    hand_written: 50_000,
    fnhooks: 50_000,
    pfn_extras: 10_000,
    ignite: 10_000,
    pytorch_lightning: 2_500,
}


def per_step(build, periods):
    loop = build(periods, LOOPS[build])
    began = time.process_time()
    loop()
    return (time.process_time() - began) / LOOPS[build]


def with_watchdog(on, steps=100_000):
    began = time.process_time()
    fh.fit(fh.State(), range(steps), nothing, fh.watchdog(600) if on else fh.chain())
    return (time.process_time() - began) / steps


class Own:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def own_loop(data):
    began = time.process_time()
    with fh.running(fh.State()) as run:
        for batch in run.batches(data):
            run.step(nothing(run.state, batch))
    return time.process_time() - began


def with_fit(data):
    began = time.process_time()
    fh.fit(fh.State(), data, nothing)
    return time.process_time() - began


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    cases = {f"{k} periodic hooks": range(1000, 1000 + k) for k in (0, 10, 100)}
    cases["10 hooks at every step"] = [1] * 10
    table = []
    for name, periods in cases.items():
        contenders = {loop: functools.partial(per_step, loop, periods) for loop in LOOPS}
        times = interleaved(contenders, rounds=7)
        fastest = min(list(times.values())[2:], key=statistics.median)
        report(f"empty step, {name} / fastest peer", times[fnhooks], fastest)
        table.append(" | ".join([name, *(spread(values, 1e6) for values in times.values())]))
    watched = interleaved({on: functools.partial(with_watchdog, on) for on in (False, True)}, 7)
    added = [a - b for a, b in zip(watched[True], watched[False], strict=True)]
    print(f"| what `watchdog` adds to a step | {spread(added, 1e6)} µs |")
    for kind, make in {"numbers": int, "objects that no file can hold": lambda n: object()}.items():
        data = Own([make(n) for n in range(20_000)])
        times = interleaved({way: functools.partial(way, data) for way in (own_loop, with_fit)}, 7)
        report(
            f"empty step of `running` over an iterable of {kind} / of `fit`",
            times[own_loop],
            times[with_fit],
        )
    print("\n| microseconds a step |", " | ".join(loop.__name__ for loop in LOOPS), "|")
    print("|---" * 6 + "|", *(f"| {line} |" for line in table), sep="\n")


if __name__ == "__main__":
    main()
