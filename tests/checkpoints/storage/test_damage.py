import errno
import io
import os
import random
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from support import count_up, counter_state, finish, load, noting, run, saved_steps, start

import fnhooks as fh
from fnhooks.checkpoints.storage import archives, files, folders, stores


def count(hook, steps, **options):
    return run(hook, steps, step=count_up, state=counter_state(), **options)


def path(step, folder="a"):
    return Path(folder, f"checkpoint-{step:09d}.pt")


def overwritten(whole, place, new):
    return (whole[:place] + new + whole[place + len(new) :])[: len(whole)]


def damaged_at(whole, place, bit):
    versions = [
        overwritten(whole, place, bytes([whole[place] ^ 1 << bit])),
        overwritten(whole, place, bytes(64)),
        overwritten(whole, place, b"\xff\xff\xff\x7f" * 2),
        whole[:place],
    ]
    return [version for version in versions if version != whole]


def flip_directory_offset(file):
    whole = file.read_bytes()
    place = whole.rindex(b"PK\x06\x06") + 50
    file.write_bytes(damaged_at(whole, place, 0)[0])


@pytest.mark.parametrize("folder", ["a", "memory://damage"])
def test_a_damaged_file_is_never_loaded_and_its_header_is_right_or_absent(folder, request):
    count(fh.checkpoint("a"), 1)
    whole = path(1).read_bytes()
    location = stores.location("path", f"{folder}/copy.pt")
    request.addfinalizer(location.unlink)
    header = archives.read_header(path(1))
    directory = whole.index(b"PK\x01\x02")
    chance = random.Random(0)
    places = [
        whole.index(header["run_id"].encode()),
        *range(directory, directory + 46, 2),
        *range(len(whole) - 120, len(whole), 3),
        *chance.sample(range(len(whole)), 30),
    ]
    for place in places:
        for damaged in damaged_at(whole, place, chance.randrange(8)):
            with fsspec.open(f"{folder}/copy.pt", "wb") as file:
                file.write(damaged)
            found = archives.read_header(location)
            assert found is None or (found["run_id"], found["step"]) == (header["run_id"], 1)
            with pytest.raises(fh.DamagedFile):
                files.read(location)


def test_a_flipped_directory_offset_leads_every_reader_to_the_checkpoint_before():
    count(fh.every(2)(fh.checkpoint("a")), 4)
    flip_directory_offset(path(4))
    assert folders.newest_header(Path("a"))["step"] == 2
    entries = folders.CheckpointFolder(Path("a")).entries(4)
    assert folders.roll_back_candidates(entries, None, ()) == [2]
    assert folders.steps_to_remove(entries, 1, None) == []
    model = counter_state().model
    with pytest.warns(UserWarning, match="is damaged"):
        fh.load_weights("a", model)
    assert model.weight == 2
    with pytest.warns(UserWarning, match="is damaged"):
        count(fh.chain(noting(seen := []), fh.checkpoint("a")), 5, resume="a")
    assert seen == [3, 4, 5]


def test_a_second_folder_whose_only_header_is_damaged_does_not_stop_the_resume():
    def hook():
        return fh.chain(fh.checkpoint("a"), fh.checkpoint("b", keep=1))

    count(hook(), 2)
    os.truncate(path(2, "b"), 100)
    assert count(hook(), 4, resume="a").model.weight == 4
    assert saved_steps("b") == [4]


def test_a_second_folder_with_sound_files_of_another_program_is_refused():
    count(fh.checkpoint("a"), 2)
    Path("b").mkdir()
    torch.save({}, path(1, "b"))
    with pytest.raises(FileExistsError):
        count(fh.chain(fh.checkpoint("a"), fh.checkpoint("b")), 4, resume="a")


def test_a_named_file_with_a_damaged_header_is_reported_as_damaged():
    count(fh.chain(fh.checkpoint("a"), fh.at(2)(fh.checkpoint("b"))), 4)
    path(4, "b").unlink(missing_ok=True)
    os.truncate(path(4), 100)
    with pytest.raises(fh.DamagedFile):
        count(fh.checkpoint("a"), 5, resume=path(4))
    with pytest.warns(UserWarning, match="is damaged"):
        count(fh.chain(), 5, resume=[path(4), "b"])


def test_a_file_that_was_saved_again_is_checked_too():
    count(fh.checkpoint("a"), 1)
    torch.save(load(path(1)), path(1))
    flip_directory_offset(path(1))
    assert archives.is_damaged(path(1))


def test_torch_never_runs_a_damaged_pickle():
    count(fh.checkpoint("a"), 1)
    path(1).write_bytes(path(1).read_bytes().replace(b"\x80\x02}", b"\x80\x03}", 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # torch would warn of the pickle's protocol.
        with pytest.raises(fh.DamagedFile):
            files.read(path(1))
    assert not caught


class FailingDisk:
    """A file of which one read fails."""

    def __init__(self, content, failing_read, code):
        self.content = content
        self.reads_left = failing_read
        self.code = code

    def is_file(self):
        return True

    def open(self, *args):
        disk = self

        class File(io.BytesIO):
            def read(self, *args):
                disk.count_read()
                return super().read(*args)

            def readinto(self, buffer):
                disk.count_read()
                return super().readinto(buffer)

        return File(self.content)

    def count_read(self):
        self.reads_left -= 1
        if self.reads_left == 0:
            raise OSError(self.code, "the disk failed")


@pytest.mark.parametrize("code", [errno.EIO, errno.EINVAL])
@pytest.mark.parametrize("read", [archives.read_header, files._load])
def test_a_failed_read_is_not_taken_for_damage(read, code):
    count(fh.checkpoint("a"), 1)
    for failing_read in range(1, 30):
        disk = FailingDisk(path(1).read_bytes(), failing_read, code)
        try:
            saved = read(disk)
        except OSError as error:
            assert error.errno == code
        else:
            assert saved["step"] == 1


def test_a_folder_is_listed_and_its_headers_are_read_without_torch():
    run(fh.checkpoint("a"), 2)
    code = """
import sys
from fnhooks.checkpoints.storage import folders, stores
folder = stores.location("folder", "a")
print(folders.newest_header(folder)["step"], stores.is_locked(folder), "torch" in sys.modules)
"""
    assert finish(start("-c", code))[0].split() == ["2", "False", "False"]
