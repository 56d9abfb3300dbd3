"""A replay of the finished batches moves no extra on, and tells when it gives other batches."""

import collections
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import mse, new_state, noting, pause_at, run, shuffled
from torch.utils.data import DataLoader

import fnhooks as fh


@pytest.fixture(autouse=True)
def log_advice(caplog):
    caplog.set_level(logging.WARNING, "fnhooks")


class Corpus:
    def __init__(self, tokens):
        self.tokens, self.position = tokens, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def in_namespace(tokens):
    return SimpleNamespace(tokens=tokens, position=0)


def next_token(corpus):
    corpus.position += 1
    return corpus.tokens[corpus.position]


def read(corpus):
    while True:
        yield next_token(corpus)


def read_global(corpus):
    script = "def read():\n while True: yield next_token(CORPUS)"
    exec(script, names := {"CORPUS": corpus, "next_token": next_token})
    return names["read"]()


READERS = {
    "an argument": read,
    "a global": read_global,
    "islice": lambda corpus: itertools.islice(read(corpus), 999),
    "map": lambda corpus: map(lambda _: next_token(corpus), itertools.count()),  # noqa: C417
    "chain around a global": lambda corpus: itertools.chain([], read_global(corpus)),
    "a generator around zip": lambda corpus: (x for x, _ in zip(read(corpus), itertools.count())),
    "iter with a sentinel": lambda corpus: iter(lambda: next_token(corpus), None),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("size", [99, 300_000])
@pytest.mark.parametrize("make_extra", [Corpus, in_namespace])
def test_an_extra_that_the_data_uses_resumes_exactly(make_extra, size, reader, caplog):
    def train(*hooks):
        corpus = make_extra(torch.arange(size))
        hook = fh.chain(noting(seen, lambda state: int(state.batch)), fh.checkpoint("a"), *hooks)
        run(hook, 9, READERS[reader](corpus), state=fh.State(extras={"c": corpus}), resume="a")

    seen = []
    train(pause_at(3))
    train(pause_at(6))
    train()
    assert seen == list(range(1, 10)) and not caplog.messages


def test_epochs_of_one_batch_do_not_copy_an_extra_at_each_step():
    class Counted(Corpus):
        def state_dict(self):
            calls.append(self)
            return super().state_dict()

    calls, corpus = [], Counted(torch.arange(300_000))
    data = DataLoader([0], collate_fn=lambda _: next_token(corpus))
    run(fh.chain(), 20, data, state=fh.State(extras={"c": corpus}))
    assert len(calls) < 5


@pytest.mark.parametrize("reader", READERS)
def test_a_roll_back_leaves_the_datas_position_alone_behind_any_iterator(reader):
    corpus = in_namespace(torch.arange(99))
    hook = fh.chain(
        noting(seen := [], lambda state: int(state.batch)),
        fh.at(2)(fh.checkpoint("a")),
        fh.at(4)(fh.roll_back("a", margin=2)),
    )
    run(hook, 6, READERS[reader](corpus), state=fh.State(extras={"c": corpus}))
    assert seen == list(range(1, 7))


class Average:
    def __init__(self):
        self.module = torch.nn.Linear(1, 1)

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, state):
        self.module.load_state_dict(state)


class Trainer:
    """Its batches are reached through the same object as all that its step uses."""

    def __init__(self):
        self.average = Average()
        self.kept = SimpleNamespace(size=1, hidden=torch.zeros(()))

    def batches(self):
        while True:
            yield self.kept.size

    def __call__(self, state, batch):
        if state.step == 3:
            self.average.module.bias.data.fill_(torch.nan)
            self.kept.hidden += torch.nan


def test_a_roll_back_restores_weights_near_the_data():
    trainer = Trainer()
    state = fh.State(extras={"average": trainer.average, "kept": trainer.kept})
    hook = fh.chain(fh.at(2)(fh.checkpoint("a")), fh.at(4)(fh.roll_back("a", margin=2)))
    run(hook, 6, trainer.batches(), trainer, state)
    assert trainer.average.module.bias.isfinite().all()


def test_a_run_that_saves_nothing_does_not_copy_a_large_extra_at_each_epoch():
    class Uncopyable(list):
        def __deepcopy__(self, memo):
            pytest.fail("It was copied.")

    corpus = Corpus(Uncopyable([torch.zeros(600_000)]))

    class Data:
        def __iter__(self):
            return iter([corpus.position] * 2)

    assert run(fh.chain(), 6, Data(), state=fh.State(extras={"c": corpus})).epoch >= 2


def test_a_lazy_module_in_a_namespace_resumes():
    def train(*hooks):
        kept = SimpleNamespace(teacher=torch.nn.LazyLinear(1))
        data = DataLoader(torch.ones(8, 3), 2)
        state = fh.State(extras={"kept": kept})
        hook = fh.chain(fh.checkpoint("a"), *hooks)
        run(hook, 6, data, lambda state, batch: kept.teacher(batch).sum(), state, resume="a")
        return kept.teacher.weight

    assert train(pause_at(2)).equal(train())


def test_an_evaluation_does_not_undo_what_the_datas_thread_pool_draws():
    def prefetched(pool, generator):
        while True:
            drawn.append(pool.submit(generator.random))
            yield 0

    def evaluation(model):  # As if the pool had got round to a batch only now.
        drawn.append(pool.submit(generator.random))
        return drawn[-1].result()

    drawn, generator = [], np.random.default_rng(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        run(fh.evaluate(evaluation), 4, prefetched(pool, generator), state=new_state())
    assert len({future.result() for future in drawn}) == len(drawn) == 8


def endless(loader):
    while True:
        yield from loader


def endless_global(loader):
    exec("def endless():\n while True: yield from LOADER", names := {"LOADER": loader})
    return names["endless"]()


ENDLESS = {
    "an argument": endless,
    "a global": endless_global,
    "itertools": lambda loader: itertools.chain.from_iterable(itertools.repeat(loader)),
}


@pytest.mark.parametrize("wrap", ENDLESS)
def test_an_evaluation_on_the_loader_of_endless_data_changes_no_batch(wrap, caplog):
    def train(*hooks, evaluates=True, **options):
        loader = shuffled(generator=torch.Generator().manual_seed(0))
        if evaluates:
            judge = fh.evaluate(lambda model: sum(mse(model, batch) for batch in loader))
            hooks = (fh.every(3)(judge), *hooks)
        data = ENDLESS[wrap](loader)
        state = run(fh.chain(*hooks), 17, data, fh.backprop(mse), new_state(), **options)
        return state.model[0].weight

    train(fh.checkpoint("a"), pause_at(13))
    assert train(resume="a").equal(train()) and train().equal(train(evaluates=False))
    assert not caplog.messages


def paused_and_resumed(make_data, loss=mse, cut=13):
    """Whether the resume is exact. `make_data` takes the model."""

    def train(*hooks, **options):
        state = new_state()
        data = make_data(state.model)
        return run(fh.chain(*hooks), cut + 4, data, fh.backprop(loss), state, **options)

    train(fh.checkpoint("a"), pause_at(cut))
    return train(resume="a").model[0].weight.equal(train().model[0].weight)


def order(has_own_generator):
    return torch.Generator().manual_seed(0) if has_own_generator else None


@pytest.mark.parametrize("has_own_generator", [False, True])
def test_data_that_names_the_model_resumes_exactly(has_own_generator):
    def on_device(model):
        for batch in endless(shuffled(generator=order(has_own_generator))):
            yield [part.to(next(model.parameters()).device) for part in batch]

    assert paused_and_resumed(on_device)


def test_an_error_in_a_replay_says_so_and_live_then_resumes_from_the_same_checkpoint():
    def train(wrap, *hooks):
        def tasks():
            while True:
                yield work.queue.popleft()

        def step(state, task):
            seen.append(task)
            work.queue.append(2 * task)

        work.queue = collections.deque([1])
        hook, state = fh.chain(fh.checkpoint("a"), *hooks), fh.State(extras={"work": work})
        run(hook, 6, wrap(tasks()), step, state, resume="a")

    seen, work = [], SimpleNamespace()
    train(iter, pause_at(3))
    with pytest.raises(IndexError, match=r"replaying the epoch's finished batches.*live\(data\)"):
        train(iter)
    assert list(work.queue) == [8]
    train(fh.live, pause_at(5))
    train(fh.live)
    assert seen == [1, 2, 4, 8, 16, 32]
