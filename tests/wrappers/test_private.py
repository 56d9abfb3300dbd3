"""The private attributes of torch that we lean on, so that a new torch names the one it drops."""

import inspect
import re
import types

import pytest
import torch
import torch._dynamo
from support import ROOT
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

USED = {
    "_orig_mod": lambda: torch.compile(nn.ReLU()),
    "_modules": nn.ReLU,
    "_buffers": nn.ReLU,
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
    "_has_rebuilt_buckets": lambda: DistributedDataParallel,
    "_sync_buffers": lambda: DistributedDataParallel,
    "will_sync_module_buffers": lambda: DistributedDataParallel,
    "require_forward_param_sync": lambda: DistributedDataParallel,
    "_extra_state": lambda: types.SimpleNamespace(**{nn.modules.module._EXTRA_STATE_KEY_SUFFIX: 0}),
    "_dynamo": lambda: torch,
    "one_graph": lambda: torch._dynamo.symbolic_convert.InstructionTranslatorBase,
    "_higher_order_ops": lambda: torch,
    "_register_effectful_op": lambda: torch._higher_order_ops.effects,
}


@pytest.mark.parametrize("name", USED)
def test_torch_still_has_the_attribute(name):
    owner = USED[name]()
    in_source = inspect.isclass(owner) and f"self.{name}" in inspect.getsource(owner)
    assert in_source or hasattr(owner, name), f"torch {torch.__version__} has dropped {name}"


def test_they_are_all_listed_and_used_in_one_folder():
    for path in (ROOT / "fnhooks").rglob("*.py"):
        private = set(re.findall(r'[."](_[a-z]\w+)', path.read_text()))
        is_wrapper = path.parent.name == "wrappers"
        assert private <= USED.keys() if is_wrapper else not private & USED.keys()
