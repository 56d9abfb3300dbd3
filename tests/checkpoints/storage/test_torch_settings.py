"""What users set in torch for loading and saving breaks nothing of ours, and stays as it is."""

import mmap
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from support import assert_same, load, mse, new_state, pause_at, run, samples, saved_steps, shuffled
from torch.serialization import LoadEndianness
from torch.utils.serialization import config

import fnhooks as fh
from fnhooks.__main__ import main
from fnhooks.checkpoints.storage import archives, files
from fnhooks.wrappers import serialization

SETTINGS = [
    {"load.mmap": True},
    {"load.mmap": True, "load.mmap_flags": mmap.MAP_SHARED, "load.calculate_storage_offsets": True},
    {"load.endianness": LoadEndianness.BIG, "save.use_pinned_memory_for_d2h": True},
    {"save.compute_crc32": False},
    {"save.compute_crc32": False, "save.storage_alignment": 4096},
]


def train(value, folder, *hooks, background=False, **options):
    saves = fh.every(2)(
        fh.evaluate(fh.average(mse, [samples()[:]])),
        fh.save_best(folder, "val/loss", mode="min"),
        fh.checkpoint(folder, keep=2, background=background),
    )
    hook = fh.chain(saves, *hooks)
    return fh.fit(new_state(value), shuffled(), fh.backprop(mse), hook, max_steps=8, **options)


def everything_works(capsys, background=False):
    unbroken = train(0, "a")
    train(0, "b", pause_at(4), background=background)
    resumed = train(1, "b", resume="b", background=background)
    assert_same([resumed.model, resumed.optimizer], [unbroken.model, unbroken.optimizer])
    assert saved_steps("b") == [6, 8]
    fh.load_weights("b/best-val_loss.pt", model := new_state(2).model)
    fh.load_weights("b", model)
    assert_same(model, unbroken.model)
    assert main(["b"]) == 0 and "8/8" in capsys.readouterr().out
    for path in Path("b").glob("*.pt"):
        assert zipfile.ZipFile(path).testzip() is None


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_setting_breaks_nothing_and_is_kept(settings, background, capsys):
    with config.patch(settings):
        everything_works(capsys, background)
        assert {key: getattr(config, key) for key in settings} == settings


@pytest.mark.parametrize("name", ["WEIGHTS_ONLY", "NO_WEIGHTS_ONLY"])
def test_a_variable_that_forces_a_way_of_loading_breaks_nothing(name, monkeypatch, capsys):
    monkeypatch.setenv(f"TORCH_FORCE_{name}_LOAD", "1")
    everything_works(capsys)


@pytest.mark.parametrize("forced", ["0", "1"])
def test_tensors_that_ranks_exchange_can_be_unpickled(forced, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", forced)
    values = [torch.get_rng_state(), torch.ones(2).bfloat16(), torch.empty(0), 1j]
    with config.patch({"load.mmap": True}):
        assert_same(pickle.loads(serialization.dumps(values)), values)


def test_no_tensor_is_skipped(capsys):
    with torch.serialization.skip_data():
        everything_works(capsys)


def test_a_file_without_the_checksums_of_zip_is_read_and_its_trailer_finds_damage():
    train(0, "a")
    path = Path("a/checkpoint-000000008.pt")
    saved = load(path)
    with config.patch({"save.compute_crc32": False}):
        torch.save(saved, path)
    assert archives.read_header(path)["step"] == files.read(path)["step"] == 8
    path.write_bytes(path.read_bytes()[:-2] + archives._trailer(archives.checksum(path)))
    assert archives.read_header(path)["step"] == files.read(path)["step"] == 8
    path.write_bytes(path.read_bytes().replace(b"max_steps", b"max_stepz"))
    assert archives.read_header(path) is None
    with pytest.raises(fh.DamagedFile):
        files.read(path)


def test_nothing_of_ours_lands_on_the_default_device():
    def attempt(*hooks, **options):
        model = new_state().model
        state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        picture = {"picture": torch.rand(4, 4)}
        log = fh.log(fh.tensorboard("board"), media={"val/picture": "image"})
        hook = fh.chain(fh.evaluate(lambda model: picture), fh.fail_on_nan("val/picture"), log)
        data = [samples()[:]]
        with torch.device("meta"):  # A tensor that lands there has no values.
            return run(fh.chain(hook, *hooks), 4, data, fh.backprop(mse), state, **options)

    attempt(fh.checkpoint("a"), fh.run_record("a"), pause_at(2))
    assert_same(attempt(resume="a").model, attempt().model)
