"""The private names of torch and fsspec that we use, so that a new release names one it drops."""

import ast
import inspect
import random
import re
import types

import fsspec
import numpy
import pytest
import torch
import torch._dynamo
import torch.distributed.checkpoint as dcp
from support import ROOT
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader


def scheduler():
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)


# Each name, with what has it. Some look public, but are undocumented or belong to a private object.
USED = {
    "_orig_mod": lambda: torch.compile(nn.ReLU()),
    "_modules": nn.ReLU,
    "_parameters": nn.ReLU,
    "_buffers": nn.ReLU,
    "_non_persistent_buffers_set": nn.ReLU,
    "_checkpoint_wrapped_module": lambda: checkpoint_wrapper(nn.ReLU()),
    "_version": lambda: torch.zeros(1),
    "_optimizer_step_post_hooks": lambda: scheduler().optimizer,
    "_inst": lambda: random,
    "_rand": lambda: numpy.random.mtrand,
    "_metadata": lambda: nn.ReLU().state_dict(),
    "_load_from_state_dict": nn.ReLU,
    "_load_state_dict_pre_hooks": nn.ReLU,
    "_schedulers": lambda: torch.optim.lr_scheduler.ChainedScheduler,
    "_initial_step": lambda: torch.optim.lr_scheduler.LRScheduler,
    "_get_backend": lambda: torch.distributed.ProcessGroup(0, 1),
    "_device_types": lambda: torch.distributed.ProcessGroup(0, 1),
    "_timeout": lambda: torch.distributed.ProcessGroupGloo._Options(),
    "_iterator": lambda: DataLoader([0]),
    "_workers": lambda: iter(DataLoader([0], num_workers=1)),
    "_index_sampler": lambda: iter(DataLoader([0])),
    "_shared_seed": lambda: iter(DataLoader([0])),
    "_reset": lambda: iter(DataLoader([0])),
    "_dataset_fetcher": lambda: iter(DataLoader([0])),
    "_tasks_outstanding": lambda: iter(DataLoader([0], num_workers=1)),
    "_last_yielded_worker_id": lambda: iter(StatefulDataLoader([0], num_workers=1)),
    "_initial_iter_for_state_dict": lambda: StatefulDataLoader([0]),
    "_optimizers": lambda: pytest.importorskip("accelerate").Accelerator,
    "next_iter_state": lambda: StatefulDataLoader([0]),
    "DisableTorchFunctionSubclass": lambda: torch._C,
    "_has_rebuilt_buckets": lambda: DistributedDataParallel,
    "_sync_buffers": lambda: DistributedDataParallel,
    "will_sync_module_buffers": lambda: DistributedDataParallel,
    "require_forward_param_sync": lambda: DistributedDataParallel,
    "_extra_state": lambda: types.SimpleNamespace(**{nn.modules.module._EXTRA_STATE_KEY_SUFFIX: 0}),
    "_dynamo": lambda: torch,
    "one_graph": lambda: torch._dynamo.symbolic_convert.InstructionTranslatorBase,
    "_higher_order_ops": lambda: torch,
    "_register_effectful_op": lambda: torch._higher_order_ops.effects,
    "effects": lambda: torch._higher_order_ops,
    "_EffectType": lambda: torch._higher_order_ops.effects,
    "ORDERED": lambda: torch._higher_order_ops.effects._EffectType,
    "symbolic_convert": lambda: torch._dynamo,
    "InstructionTranslator": lambda: torch._dynamo.symbolic_convert,
    "current_tx": lambda: torch._dynamo.symbolic_convert.InstructionTranslator,
    "_pin_memory_loop": lambda: torch.utils.data._utils.pin_memory,
    "_last_lr": scheduler,
    "_step_count": scheduler,
    "_get_lr_called_within_step": scheduler,
    "_is_initial": scheduler,
    "_C": lambda: torch,
    "_DisableAutocast": lambda: torch._C,
    "PyTorchFileWriter": lambda: torch._C,
    "write_end_of_file": lambda: torch._C.PyTorchFileWriter,
    "_save": lambda: torch.serialization,
    "_serialization_tls": lambda: torch.serialization,
    "skip_data": lambda: torch.serialization._serialization_tls,
    "storage_data": lambda: dcp.FileSystemReader,
    "_StorageInfo": lambda: dcp.filesystem,
    "_MEM_FORMAT_ENCODING": lambda: dcp.metadata,
    "_get_layout": lambda: torch.serialization,
    "_slice_file": lambda: dcp.FileSystemReader,
    "relative_path": lambda: dcp.filesystem._StorageInfo("a", 0, 0),
}
USED_OF_FSSPEC = ("_get_kwargs_from_urls", "_strip_protocol", "async_impl")
USED_OF_OMEGACONF = ("_get_root", "_get_node")  # The tests of configs need both.
SINCE_TORCH = {"_is_initial": "2.8"}  # We only pass over this key, so it may be missing.

OF_PYTHON = {"_getframe", "_asdict", "_fields", "_field_defaults", "_make", "_replace"}
# Our own, where they are used outside the file that defines them, or are only text.

OURS = {"_run", "_hook", "_open", "_bookmark", "_run_token", "_Live", "_built_again"}
OURS |= {"_epoch", "_seconds", "_per_second", "_names", "_fnhooks_used_version"}


@pytest.mark.parametrize("name", USED)
def test_torch_still_has_the_attribute(name):
    if torch.__version__ < SINCE_TORCH.get(name, "0"):
        pytest.skip("this torch does not have it yet")
    owner = USED[name]()
    in_source = inspect.isclass(owner) and not hasattr(owner, name)
    in_source = in_source and f"self.{name}" in inspect.getsource(owner)
    assert in_source or hasattr(owner, name), f"torch {torch.__version__} has dropped {name}"


@pytest.mark.parametrize("name", USED_OF_FSSPEC)
def test_fsspec_still_has_the_attribute(name):
    assert hasattr(fsspec.AbstractFileSystem, name), f"fsspec has dropped {name}"


def test_the_thread_that_pins_memory_is_still_named_after_its_function():
    source = inspect.getsource(torch.utils.data.dataloader)
    (call,) = [node for node in ast.walk(ast.parse(source)) if is_call_of(node, "threading.Thread")]
    options = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    assert options["target"].endswith("._pin_memory_loop") and "name" not in options


def is_call_of(node, name):
    return isinstance(node, ast.Call) and ast.unparse(node.func) == name


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


def defined_in(nodes):
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    names |= {node.id for node in stored if isinstance(node, ast.Name)}
    return names | {node.attr for node in stored if is_on_self(node)}


def private_imports(nodes):
    """For each import through a private name: what it binds, and the path from that name on."""
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}"
            private_part = re.search(r"\.(_[A-Za-z].*)", path)
            if private_part and not path.startswith("fnhooks"):
                yield alias.asname or alias.name, private_part[1].split(".")


def foreign_names(source):
    """The private names that the source uses and does not define, and what it reaches by them."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = dict(private_imports(nodes))
    found = {name for path in imports.values() for name in path}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_in_private_module = re.match(
                r"(torch|dist|dcp|fsspec)[\w.]*\._[A-Za-z][\w.]*$", owner
            )
            if is_private(node.attr) or is_in_private_module or owner.split(".")[0] in imports:
                found.add(node.attr)
        elif isinstance(node, ast.keyword) and is_private(node.arg or ""):
            found.add(node.arg)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.()]+", str(node.value)):
            found.update(filter(is_private, re.findall(r"\w+", str(node.value))))
        elif isinstance(node, ast.ClassDef) and "FileSystem" in "".join(
            map(ast.unparse, node.bases)
        ):
            found.update(inner.attr for inner in ast.walk(node) if is_on_self(inner))
    return found - defined_in(nodes) - OF_PYTHON - OURS


def test_they_are_all_listed_and_those_of_torch_are_used_in_one_folder():
    unlisted = {}
    for path in (ROOT / "fnhooks").rglob("*.py"):
        allowed = {
            *USED_OF_FSSPEC,
            *USED_OF_OMEGACONF,
            *(USED if path.parent.name == "wrappers" else ()),
        }
        if names := foreign_names(path.read_text()) - allowed:
            unlisted[path.name] = names
    assert not unlisted


@pytest.mark.parametrize(
    "source",
    [
        "store._new()",
        "effects._New.A",
        "loader._new = None",
        "getattr(model, '_new', None)",
        "thread.name.endswith('(_new)')",
        "torch.save(a, b, _new=True)",
        "import torch._new",
        "from torch.utils import _new",
        "from torch._dynamo import new",
        "from torch._dynamo import a\na.b().new",
        "torch._C.new",
        "class A(dcp.FileSystemReader):\n    def f(self): self.new",
    ],
)
def test_the_guard_sees_a_name_however_it_is_reached(source):
    assert foreign_names(source) & {"_new", "_New", "new"}
