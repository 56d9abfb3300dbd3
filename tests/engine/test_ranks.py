"""Real gloo jobs on loopback, each under a time limit."""

import itertools
import re
import signal
import sys
import time
from pathlib import Path

import mesh_jobs
import pexpect
import pytest
import rank_jobs
import torch
from support import (
    ROOT,
    assert_same,
    child_env,
    finish,
    load,
    mse,
    rows_in,
    run,
    samples,
    saved_steps,
    shuffled,
    start,
    torchrun,
    wait_for,
)
from torch.utils.data import DataLoader, DistributedSampler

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
    check_passed(name, 2, *results)


def check_passed(name, ranks, folder, errors):
    found = [path.read_text() for path in (folder / name).glob("result*")]
    assert found == ["passed"] * ranks, "\n".join(found) or f"it was not reached:\n{errors[-1500:]}"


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


def test_two_ranks_go_on_as_one_with_true_sums(results, monkeypatch):
    monkeypatch.chdir(results[0] / "the_sums_of_an_unfinished_row_are_saved_for_fewer_ranks")
    data = DataLoader(range(96), 8, sampler=DistributedSampler(range(96), 1, 0))
    hook = fh.at(12)(rank_jobs.summing_log())
    with pytest.warns(fh.InexactResume, match="2 rank.*samples are the same, and the bits are not"):
        fh.fit(fh.State(), data, lambda state, batch: {"total": batch.sum()}, hook, resume="a")
    assert [(row["step"], row["total"]) for row in rows_in("log")] == [(12, sum(range(96)))]


def test_ranks_with_other_weights_do_not_go_on_as_fewer(results):
    folder = results[0] / "large_models_that_differ_are_all_saved/a"
    with pytest.raises(ValueError, match="other weights for each of 2 ranks"):
        run(
            fh.chain(),
            2,
            state=fh.State(model := torch.nn.Embedding(2**10, 2**15 + 1)),
            resume=folder,
        )
    with pytest.warns(UserWarning, match="these are rank 0's"):
        fh.load_weights(folder, model)
    assert not model.weight.any()


@pytest.fixture(scope="module")
def mesh_results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    return folder, finish(start(*torchrun(4), mesh_jobs.__file__, cwd=folder), code=None)[1]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="over gloo, its FSDP does not average")
@pytest.mark.parametrize("name", mesh_jobs.SCENARIOS)
def test_on_four_ranks(name, mesh_results):
    check_passed(name, 4, *mesh_results)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="over gloo, its FSDP does not average")
@pytest.mark.parametrize("name", list(mesh_jobs.SCENARIOS)[:3])
def test_a_run_on_a_mesh_goes_on_in_one_process(name, mesh_results):
    size = 80 if "hsdp" in name else 40
    data = DataLoader(samples(size), size // 5, sampler=DistributedSampler(range(size), 1, 0))
    state, folder = mesh_jobs.with_adam(mesh_jobs.plain_model(3)), mesh_results[0] / name
    with pytest.warns(fh.InexactResume, match="4 rank.*the samples are the same"):
        state = mesh_jobs.train(state, data, resume=folder / "b")
    torch.testing.assert_close(dict(state.model.state_dict()), load(folder / "whole0.pt"))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its torchrun cannot pass SIGUSR1 on")
def test_a_job_is_stopped_on_three_ranks_as_the_guide_says_and_finishes_on_two():
    flags = re.findall(r"--signals-to-handle=\S+", (ROOT / "docs/clusters.md").read_text())
    job = start(*torchrun(3), flags[0], rank_jobs.__file__, "shrinking")
    wait_for(lambda: len(list(Path().glob("ready*"))) == 3, job)
    job.send_signal(signal.SIGUSR1)
    finish(job, code=None)
    assert saved_steps("a") == [3]
    out, errors = finish(launch("shrinking"))
    assert "3 rank(s) and this run has 2; the samples are the same, and the bits are not" in errors
    seen = [tuple(map(int, line.split())) for line in Path("seen").read_text().splitlines()]
    assert set(seen) == set(itertools.product(range(2), range(103)))
    assert len(seen) == 103 + 104 and out.count("epoch 2, 207 samples") == 2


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


def test_a_failed_evaluation_does_not_wait_for_a_rank_that_is_in_a_collective():
    _, errors = finish(launch("failure_ahead_of_a_collective"), code=1, timeout=100)
    assert "ZeroDivisionError: only on rank 1" in errors


def test_torchs_detailed_checks_pass(monkeypatch):
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    finish(launch("debug_detail"))
