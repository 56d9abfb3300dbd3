"""Loaders and generators that the data does not hold itself, but that its code uses."""

import random
import sysconfig

import pytest
from support import noting, pause_at, run

import fnhooks as fh
from fnhooks.data.discovery import DataParts

START = """
import functools, random, types, numpy, torch
from torch.utils.data import DataLoader, DistributedSampler

def shuffled():
    return DataLoader(range(12), 3, True, generator=torch.Generator().manual_seed(0))

def distributed():
    return DataLoader(range(12), 3, sampler=DistributedSampler(range(12), 1, 0))
"""

# Each wraps a loader that `make` builds.
WRAPPERS = {
    "a global": """
loader = make()
class Data:
    def __iter__(self):
        return (batch for batch in loader)
data = Data()
""",
    "a global in a lambda": """
loader = make()
class Again:
    def __init__(self, begin):
        self.begin = begin
    def __iter__(self):
        return self.begin()
data = Again(lambda: iter(loader))
""",
    "a method's closure": """
def wrap(loader):
    class Data:
        def __iter__(self):
            yield from loader
    return Data()
data = wrap(make())
""",
    "a data module's property": """
class Module:
    def __init__(self):
        self._train, self._val = make(), make()
    @property
    def train(self):
        return self._train
class Data:
    def __init__(self):
        self.module = Module()
    def __iter__(self):
        yield from self.module.train
data = Data()
""",
}

RANDOM = {
    "a global, in a helper": """
chance = numpy.random.default_rng(0)
class Samples:
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return self.noise()
    @staticmethod
    def noise():
        return chance.random()
data = DataLoader(Samples(), 3)
""",
    "a class's attribute": """
class Collate:
    chance = random.Random(0)
    def __call__(self, items):
        return torch.tensor([self.chance.random()])
data = DataLoader(range(12), 3, collate_fn=Collate())
""",
    "a config, from a bound method": """
class Module:
    def __init__(self):
        self.config = types.SimpleNamespace(chance=random.Random(0))
    def collate(self, items):
        return torch.tensor([self.config.chance.random()])
data = DataLoader(range(12), 3, collate_fn=Module().collate)
""",
    "a default": """
data = DataLoader(range(12), 3, collate_fn=lambda _, r=random.Random(0): torch.tensor([r.random()]))
""",
    "a partial": """
draw = lambda items, chance: torch.tensor([chance.random()])
data = DataLoader(range(12), 3, collate_fn=functools.partial(draw, chance=random.Random(0)))
""",
}


def built(script, make="shuffled"):
    exec(f"{START}make = {make}{script}", names := {"__name__": "script"})
    return names["data"]


def batches(data, *hooks, folder="a", **options):
    note = noting(seen := [], lambda state: state.batch.tolist())
    run(fh.chain(note, fh.checkpoint(folder), *hooks), 12, data, resume=folder, **options)
    return seen


@pytest.mark.parametrize("cut", [2, 4, 6])
@pytest.mark.parametrize("name", WRAPPERS | RANDOM)
def test_a_resume_is_exact(name, cut):
    script = (WRAPPERS | RANDOM)[name]
    resumed = batches(built(script), pause_at(cut)) + batches(built(script))
    assert resumed == batches(built(script), folder="b")


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_epoch_reaches_the_one_loader_that_is_used(name):
    data = built(WRAPPERS[name], "distributed")
    assert batches(data) == batches(built("\ndata = make()", "distributed"), folder="b")
    assert len(DataParts(data, fh.State()).loaders) == 1


def test_pythons_global_generator_is_not_taken_for_the_datas_own():
    shuffle = random.shuffle
    data = built("\ndata = make()", "distributed")
    data.collate_fn = lambda items: shuffle(items)
    assert DataParts(data, fh.State()).generators == []


def test_a_proxy_that_cannot_be_looked_at_is_left_alone():
    script = """
import weakref
gone = weakref.proxy(torch.nn.ReLU())
data = DataLoader(range(12), 3, collate_fn=lambda items: torch.tensor(items) if items else gone)
"""
    assert batches(built(script))[0] == [0, 1, 2]


def test_a_global_generator_that_has_been_renamed_warns():
    script = RANDOM["a global, in a helper"]
    batches(built(script), pause_at(4))
    with pytest.warns(fh.InexactResume, match=r"no generator for the saved state of data.*chance"):
        batches(built(script.replace("chance", "luck")))


@pytest.mark.parametrize(
    "change", [("self.own = ", "self.new, self.own = random.Random(), "), ("own", "mine")]
)
def test_a_datasets_generator_is_found_beside_a_new_one_or_under_another_name(change):
    script = """
class Samples:
    def __init__(self):
        self.own = random.Random(0)
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return self.own.random()
data = DataLoader(Samples(), 3)
"""
    resumed = batches(built(script), pause_at(6)) + batches(built(script.replace(*change)))
    assert resumed == batches(built(script), folder="b")


def test_a_generator_of_an_installed_project_warns_until_it_is_declared():
    def installed(declared):
        script = f"{START}{RANDOM['a global, in a helper']}"
        exec(compile(script, f"{sysconfig.get_path('purelib')}/project.py", "exec"), names := {})
        return names["data"], fh.State(extras={"chance": names["chance"]} if declared else {})

    def train(declared, *hooks, folder):
        data, state = installed(declared)
        return batches(data, *hooks, folder=folder, state=state)

    train(False, pause_at(6), folder="a")
    with pytest.warns(fh.InexactResume, match=r"another batch.*State\(extras"):
        train(False, folder="a")
    assert train(True, pause_at(6), folder="b") + train(True, folder="b") == train(True, folder="c")
