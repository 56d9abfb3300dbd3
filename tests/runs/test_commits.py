"""The commit in `run.json`, where git gives no answer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

import fnhooks as fh
from fnhooks.__main__ import main
from fnhooks.runs import commits


def git(*words):
    user = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *user, *words], text=True).strip()


def recorded():
    run(fh.run_record("a"), 1)
    record = Path("a/run.json")
    return json.loads(record.read_text())["attempts"][-1]["git"]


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


@pytest.mark.parametrize("layout", ["loose", "packed", "detached", "worktree"])
def test_another_owners_checkout_keeps_its_commit_and_runs_nothing(
    layout, commit, monkeypatch, caplog
):
    if layout == "packed":
        git("pack-refs", "--all")
    elif layout == "detached":
        git("checkout", "-q", "--detach")
    elif layout == "worktree":
        git("worktree", "add", "-q", "linked")
        monkeypatch.chdir("linked")
    git("config", "core.fsmonitor", "touch ran; false")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")  # The machine may trust every checkout.
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "none")
    assert recorded() == {"commit": commit, "dirty": None}
    assert "safe.directory" in caplog.text and not Path("ran").exists()


def test_a_slow_status_keeps_the_commit(commit, monkeypatch, caplog, capsys):
    git("config", "core.fsmonitor", "sleep 2; false")
    monkeypatch.setattr(commits, "_TIMEOUT_SECONDS", 0.5)
    assert recorded() == {"commit": commit, "dirty": None}
    assert "took over" in caplog.text
    assert main(["a"]) == 0 and f"{commit[:8]}+?" in capsys.readouterr().out


def test_the_commit_is_kept_without_git(commit, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    assert recorded() == {"commit": commit, "dirty": None}
    assert "Install it" in caplog.text


@pytest.mark.parametrize("is_checkout", [False, True])
def test_nothing_is_said_where_there_is_no_commit(is_checkout, caplog):
    if is_checkout:
        git("init", "-q")
    assert recorded() is None and not caplog.messages
