"""Real gloo jobs on loopback, each under a time limit."""

import sys
import time
from pathlib import Path

import pexpect
import pytest
import rank_jobs
import torch
from support import (
    assert_same,
    child_env,
    finish,
    load,
    mse,
    run,
    saved_steps,
    shuffled,
    start,
    torchrun,
    wait_for,
)

import fnhooks as fh

pytestmark = pytest.mark.xdist_group("ranks")  # So that the shared job runs once.


def launch(job, ranks=2, **options):
    return start(*torchrun(ranks), rank_jobs.__file__, job, **options)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    state = fh.State(model := rank_jobs.mlp(), torch.optim.Adam(model.parameters(), lr=0.05))
    run(fh.checkpoint(folder / "single"), 3, shuffled(), fh.backprop(mse), state)
    return folder, finish(launch("scenarios", cwd=folder), code=None)[1]


@pytest.mark.parametrize("name", rank_jobs.SCENARIOS)
def test_on_two_ranks(name, results):
    folder, errors = results
    found = [path.read_text() for path in (folder / name).glob("result*")]
    assert found == ["passed"] * 2, "\n".join(found) or f"it was not reached:\n{errors[-1500:]}"


def test_a_sharded_checkpoint_loads_and_resumes_in_one_process(results):
    folder = results[0] / "fsdp_is_saved_sharded_pruned_checked_and_resumed_exactly"
    fh.load_weights(folder / "a/checkpoint-000000008.pt", model := rank_jobs.mlp())
    assert_same(dict(model.state_dict()), load(folder / "whole0.pt"))
    state = fh.State(other := rank_jobs.mlp(), torch.optim.Adam(other.parameters(), lr=0.05))
    with pytest.warns(UserWarning, match="2 rank.*data order differs"):
        assert run(fh.chain(), 9, shuffled(40), state=state, resume=folder / "a").step == 9
    assert_same(other, model)
    moments = state.optimizer.state[other[0].weight]
    assert moments["step"] == 8 and moments["exp_avg"].shape == (7, 3)


def test_three_ranks_resume_exactly():
    finish(launch("three_ranks", ranks=3))


def test_an_error_on_one_rank_ends_the_job_with_that_error():
    _, errors = finish(launch("error"), code=1, timeout=100)
    assert "ZeroDivisionError: only on rank 1" in errors and saved_steps("a") == [1, 2]


def test_sigterm_to_torchrun_saves_the_last_finished_step_while_one_rank_waits_for_data():
    job = launch("preempted")
    wait_for(Path("ready").exists, job)
    job.terminate()
    out, _ = finish(job, code=None)
    assert job.returncode != 0 and "finished" not in out
    assert saved_steps("a") == [1] and load("a/checkpoint-000000001.pt")["paused"]
    assert finish(launch("preempted"))[0].count("finished") == 2


def test_a_shell_opens_on_one_rank_while_the_other_waits():
    Path("SHELL").touch()
    arguments = [*torchrun(), rank_jobs.__file__, "shell"]
    job = pexpect.spawn(sys.executable, arguments, env=child_env(), encoding="utf-8", timeout=100)
    for line in ("state = state.pause('by hand')", "c"):
        job.expect(r"\(Pdb\)")
        assert "rank 1:" not in job.before
        time.sleep(2)  # The watchdog of the rank that waits must be off too.
        job.sendline(line)
    out = job.read()
    assert "rank 0: 2 by hand" in out and "rank 1: 2 by hand" in out and "(Pdb)" not in out
