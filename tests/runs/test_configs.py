"""A record, a checkpoint and a best file each show the config that made their results."""

import json
import logging
from pathlib import Path

import pytest
from support import crash_at, echo, load, run

import fnhooks as fh


def record(folder, name="run.json"):
    return json.loads(Path(folder, name).read_text())


def train(folder, config, *hooks, steps=10, step=echo, **options):
    saves = fh.every(5)(fh.checkpoint(folder), fh.save_best(folder, "loss", mode="max"))
    hook = fh.chain(saves, fh.run_record(folder, config), *hooks)
    return run(hook, steps, step=step, **{"resume": folder} | options)


def configs_in(folder):
    """The configs of the record, the newest checkpoint and the best file."""
    newest = max(Path(folder).glob("checkpoint-*.pt"))
    files = [record(folder), load(newest), load(f"{folder}/best-loss.pt")]
    return [file["config"] for file in files]


def fail(state, batch):
    raise ZeroDivisionError


@pytest.mark.parametrize("parent", ["a", "a/checkpoint-000000010.pt"])
def test_a_branch_with_a_config_of_its_own_is_quiet_however_often_it_starts(parent):
    train("a", {"lr": 1})
    branch = {"steps": 20, "resume": ["b", parent]}
    with pytest.raises(ZeroDivisionError):
        train("b", {"lr": 2}, step=fail, **branch)
    assert record("b")["config"] == {"lr": 1}
    for step in (record("b")["step"] + 2, 17):
        with pytest.raises(ZeroDivisionError):
            train("b", {"lr": 2}, crash_at(step), **branch)
    train("b", {"lr": 2}, **branch)
    assert configs_in("a") == [{"lr": 1}] * 3
    assert configs_in("b") == [{"lr": 2}] * 3
    assert len(record("b")["attempts"]) == 4
    assert record("b")["attempts"][0]["config_changes"] == {"lr": [1, 2]}
    with pytest.raises(ValueError, match=r"lr.*2.*3"):
        train("b", {"lr": 3}, **branch)


def test_a_branch_that_saves_no_checkpoint_is_quiet_too():
    train("a", {"lr": 1})
    run(fh.run_record("b", {"lr": 2}), 12, step=echo, resume="a")
    assert record("b")["config"] == {"lr": 2}


def test_a_config_changes_only_once_a_step_is_taken():
    train("a", {"fold": 0})
    for _ in range(2):
        with pytest.raises(ValueError, match="fold"):
            train("a", {"fold": 1})
        assert configs_in("a") == [{"fold": 0}] * 3
    with pytest.raises(ZeroDivisionError):
        train("a", {"fold": 1}, steps=15, step=fail)
    assert configs_in("a") == [{"fold": 0}] * 3
    seen = []
    look = fh.at(11)(fh.tap(lambda state, step: seen.append(record("a")["config"])))
    train("a", {"fold": 1}, look, steps=15)
    assert seen + configs_in("a") == [{"fold": 1}] * 4


def test_a_returned_state_keeps_its_config_until_a_step_is_taken():
    state = run(fh.run_record("a", {"lr": 1}), 3)
    state = run(fh.run_record("a", {"lr": 2}), 3, state=state)
    assert record("a")["config"] == {"lr": 1}
    run(fh.run_record("a", {"lr": 2}), 4, state=state)
    assert record("a")["config"] == {"lr": 2}


def test_the_remedy_of_a_new_folder_trains_the_second_fold():
    train("a", {"fold": 0})
    with pytest.raises(ValueError, match="folder of its own"):
        train("a", {"fold": 1})
    train("b", {"fold": 1}, step=lambda state, batch: 2 * batch)
    assert configs_in("a") + configs_in("b") == [{"fold": 0}] * 3 + [{"fold": 1}] * 3
    assert [record(folder)["metrics"]["loss"] for folder in "ab"] == [9, 18]


@pytest.mark.parametrize("config", [{"lr": 2}, None])
def test_a_fresh_start_with_another_config_keeps_the_old_record(config, caplog):
    with pytest.raises(ZeroDivisionError):
        train("a", {"lr": 1}, crash_at(3))
    failed = record("a")
    with caplog.at_level(logging.INFO, "fnhooks"):
        train("a", config)
    assert record("a", "run.1.json") == failed
    assert (record("a")["config"], len(record("a")["attempts"])) == (config, 1)
    assert "run.1.json" in caplog.text
