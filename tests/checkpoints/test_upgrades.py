"""A stored file reads like one of today."""

from pathlib import Path

import pytest
from support import load, run

import fnhooks as fh
from fnhooks.checkpoints import upgrades
from fnhooks.checkpoints.storage import archives, files

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "version-1"


@pytest.mark.parametrize("read", [files.read, archives.read_header])
def test_the_first_releases_checkpoint_has_the_keys_that_a_resume_reads(read):
    run(fh.checkpoint("a"), 1)
    today = load("a/checkpoint-000000001.pt")
    stored = read(FIRST_RELEASE / "checkpoint-000000007.pt")
    assert today.keys() - stored.keys() <= {"expected_steps"}
    assert today["ranks"][0].keys() == stored["ranks"][0].keys()


def test_numbered_notes_go_to_the_folders_in_their_order():
    notes = {1: "far's", 0: "near's", 2: "of a folder that the script has dropped"}
    upgrades.name_folders(notes, ["near", "far"])
    assert notes == {"near": "near's", "far": "far's"}
