"""The commit in `run.json`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

import fnhooks as fh
from fnhooks.__main__ import main
from fnhooks.runs import record


def git(*words):
    user = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *user, *words], text=True).strip()


def recorded():
    run(fh.run_record("a"), 1)
    return json.loads(Path("a/run.json").read_text())["attempts"][-1]["git"]


@pytest.fixture(autouse=True)
def without_a_script(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", None, raising=False)


@pytest.fixture
def commit():
    git("init", "-q")
    Path("train.py").touch()
    git("add", ".")
    git("commit", "-qm", "Add the script")
    return git("rev-parse", "HEAD")


@pytest.mark.parametrize("layout", ["branch", "detached", "worktree"])
def test_only_a_change_to_a_tracked_file_makes_a_commit_dirty(layout, commit, monkeypatch):
    if layout == "detached":
        git("checkout", "-q", "--detach")
    elif layout == "worktree":
        git("worktree", "add", "-q", "linked")
        monkeypatch.chdir("linked")
    Path("untracked").touch()
    assert record._current_commit() == {"commit": commit, "dirty": False}
    Path("train.py").write_text("# Edited.")
    assert recorded() == {"commit": commit, "dirty": True}


def test_another_owners_checkout_has_no_commit_and_runs_nothing(commit, monkeypatch):
    git("config", "core.fsmonitor", "touch ran; false")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")  # The machine may trust every checkout.
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "none")
    assert recorded() is None and not Path("ran").exists()


def test_a_slow_git_does_not_hold_up_the_run(commit, monkeypatch):
    git("config", "core.fsmonitor", "sleep 2; false")
    monkeypatch.setattr(record, "_GIT_TIMEOUT_SECONDS", 0.2)
    assert recorded() is None


def test_without_git_the_commit_is_unknown(commit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert recorded() is None


def test_a_stored_commit_that_may_be_dirty_is_shown_so(capsys):
    recorded()
    path = Path("a/run.json")
    unsure = '"git": {"commit": "0123456789", "dirty": null}'
    path.write_text(path.read_text().replace('"git": null', unsure))
    assert main(["a"]) == 0 and "01234567+?" in capsys.readouterr().out


@pytest.mark.parametrize("is_checkout", [False, True])
def test_nothing_is_said_where_there_is_no_commit(is_checkout, caplog):
    if is_checkout:
        git("init", "-q")
    assert recorded() is None and not caplog.messages
