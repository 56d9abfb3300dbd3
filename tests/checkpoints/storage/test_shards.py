"""A file's folder of shards: who may remove it, and what it may hold."""

import os
import pickle
import shutil
import socket
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import run, scripted
from torch import nn
from torch.distributed.fsdp import fully_shard

import fnhooks as fh

SECOND = "a/checkpoint-000000002.pt"


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def train(steps, *hooks):
    def step(state, batch):
        nn.init.constant_(state.model.weight, state.step + 1)

    state = fh.State(fully_shard(nn.Linear(1, 1)))
    run(fh.chain(*hooks, fh.checkpoint("a", keep=2)), steps, step=step, state=state, resume="a")


def weight_in(path):
    fh.load_weights(path, model := nn.Linear(1, 1))
    return model.weight.item()


def owners():
    return sorted(folder.name.partition(".pt")[0] for folder in Path("a").glob("*.shards"))


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_a_renamed_or_copied_checkpoint_keeps_its_shards_and_loads(keep):
    train(2)
    keep(SECOND, "a/good")
    for mark in Path("a").glob("*.shards/.finished"):  # A stored folder may lack it.
        mark.unlink()
    train(5)
    assert weight_in("a/good") == 2
    assert owners() == [f"checkpoint-00000000{step}" for step in (2, 4, 5)]


def test_a_checkpoint_that_is_moved_away_finds_its_shards_when_it_is_back():
    train(2)
    os.rename(SECOND, "away.pt")
    train(5)
    os.rename("away.pt", "a/back.pt")
    assert weight_in("a/back.pt") == 2


def test_the_shards_of_a_replaced_file_and_of_a_killed_save_are_removed():
    Path("a/checkpoint-000000009.pt.0123abcd.shards").mkdir(parents=True)
    train(3, scripted("m", [3, 2, 1]), fh.save_best("a", "m", mode="min", keep=2))
    assert owners()[:2] == ["best-m", "best-m.step-000000002"] and len(owners()) == 4
    assert weight_in("a/best-m.step-000000002.pt") == 2


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_metadata_that_would_run_code_is_refused():
    train(2)
    assert weight_in(SECOND) == 2
    (metadata,) = Path().glob(f"{SECOND}.*.shards/.metadata")
    metadata.write_bytes(pickle.dumps(MakesAFolder()))
    saved = torch.load(SECOND)
    saved["shards"]["files"][".metadata"] = zlib.crc32(metadata.read_bytes())
    torch.save(saved, SECOND)
    for use in (lambda: weight_in(SECOND), lambda: train(3)):
        with pytest.raises(pickle.UnpicklingError, match="mkdir"):
            use()
    assert not Path("ran").exists()
