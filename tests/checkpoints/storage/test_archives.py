from pathlib import Path

import pytest
import torch
from support import assert_same, echo, finish, run, start
from torch import nn

import fnhooks as fh


def large_and_small():
    return nn.ParameterList(torch.randn(size) for size in (3, 3_000_001, 1, 1 << 18, 2_000_000))


def test_large_tensors_are_saved_whole_and_a_flipped_bit_in_one_is_seen():
    run(fh.checkpoint("a"), 1, state=fh.State(model := large_and_small()))
    (path,) = Path("a").glob("*.pt")
    fh.load_weights(path, other := large_and_small())
    assert_same(other.state_dict(), model.state_dict())
    content = bytearray(path.read_bytes())
    content[9_000_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(fh.DamagedFile):
        fh.load_weights(path, other)


def test_a_run_can_save_after_the_main_thread_has_ended():
    code = """
import atexit, threading, torch, fnhooks as fh

def train(folder):
    threading.current_thread() is threading.main_thread() or threading.main_thread().join()
    model = torch.nn.Linear(1000, 1000, bias=False)
    torch.nn.init.ones_(model.weight)
    fh.fit(fh.State(model), "a", lambda state, batch: None, fh.checkpoint(folder))

threading.Thread(target=train, args=["thread"]).start()
atexit.register(train, "exit")
"""
    finish(start("-c", code))
    for folder in "thread", "exit":
        fh.load_weights(next(Path(folder).glob("*.pt")), model := nn.Linear(1000, 1000, bias=False))
        assert model.weight.eq(1).all()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_damage_at_any_place_is_a_damaged_file_whatever_torch_makes_of_it():
    run(fh.save_best("a", "loss", mode="min"), 1, [1], echo, fh.State(model := nn.Linear(2, 2)))
    whole, before = Path("a/best-loss.pt").read_bytes(), model.weight.clone()
    for place in range(len(whole)):
        content = bytearray(whole)
        content[place] ^= 1 << place % 8
        Path("damaged.pt").write_bytes(content)
        with pytest.raises(fh.DamagedFile):
            fh.load_weights("damaged.pt", model)
    assert model.weight.equal(before)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it looks at Linux's /proc")
def test_a_file_is_read_once():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    run(fh.checkpoint("a"), 1, state=fh.State(model := large_and_small()))
    (path,) = Path("a").glob("*.pt")
    fh.load_weights(path, model)
    before = bytes_read()
    fh.load_weights(path, model)
    assert 1 <= (bytes_read() - before) / path.stat().st_size < 1.05
