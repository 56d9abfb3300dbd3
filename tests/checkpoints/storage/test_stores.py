"""What is kept, on a disk and in a bucket alike."""

import contextlib
import importlib.util
import io
import itertools
import math
import os
import shutil
import socket
import traceback
import uuid
from pathlib import Path

import buckets
import fsspec
import fsspec.implementations.memory
import pytest
import rank_jobs
import torch
import torch.distributed as dist
from support import (
    ROOT,
    assert_same,
    assert_same_run,
    count_up,
    counter_state,
    crash_at,
    finish,
    mse,
    new_state,
    noisy_mse,
    noting,
    pause_at,
    run,
    scripted,
    seed,
    shuffled,
    start,
    torchrun,
    wait_for,
)
from torch import nn

import fnhooks as fh

pytestmark = pytest.mark.xdist_group("stores")  # So that one server serves all.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with buckets.serving(tmp_path_factory.mktemp("server")) as port:
        yield port


@pytest.fixture
def bucket(server):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def line(server, monkeypatch):
    line = buckets.Line(server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{line.port}")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    yield line
    line.listener.close()


@pytest.fixture(params=["disk", "memory", "s3"])
def home(request):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return os.getcwd() if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def store(url):
    return fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)


def names(url):
    files, path = store(url)
    return sorted(name.rpartition("/")[2] for name in files.ls(path, detail=False))


def steps_in(url):
    return [int(name[11:20]) for name in names(url) if name.startswith("checkpoint")]


def load(url):
    files, path = store(url)
    return torch.load(io.BytesIO(files.cat_file(path)), weights_only=True)


def count(steps, *hooks, **options):
    return run(fh.chain(*hooks), steps, step=count_up, state=counter_state(), **options)


@pytest.mark.parametrize("background", [False, True])
def test_a_resume_is_exact_and_a_damaged_file_is_passed_over(home, background):
    def train(value, *hooks, **options):
        step = fh.backprop(noisy_mse)
        return fh.fit(new_state(value), shuffled(), step, fh.chain(*hooks), max_steps=9, **options)

    saver = fh.every(2)(
        fh.checkpoint(f"{home}/a", keep=2, background=background, on_saved=(saved := []).append)
    )
    train(0, saver, pause_at(5), resume=f"{home}/a")
    assert str(saved[-1]) == f"{home}/a/checkpoint-000000005.pt" and steps_in(f"{home}/a") == [4, 5]
    files, path = store(str(saved[-1]))
    files.pipe_file(path, files.cat_file(path)[:-40])
    with pytest.warns(UserWarning, match="000005.pt is damaged"):
        assert_same_run(train(1, saver, resume=f"{home}/a"), train(0))
    assert names(f"{home}/a") == ["checkpoint-000000008.pt", "checkpoint-000000009.pt"]
    with pytest.raises(FileExistsError):
        train(0, saver)
    assert not [name for name in os.listdir() if ":" in name]


def test_milestones_stay_and_do_not_count_even_when_the_schedule_changes(home):
    count(7, fh.checkpoint(f"{home}/a", keep=2, milestones=fh.Every(3)))
    assert steps_in(f"{home}/a") == [3, 5, 6, 7]
    count(10, fh.checkpoint(f"{home}/a", keep=1), resume=f"{home}/a")
    assert steps_in(f"{home}/a") == [3, 6, 10]
    with pytest.raises(TypeError, match="milestones must be a Schedule"):
        fh.checkpoint("a", milestones=fh.every(3))


def test_two_folders_resume_together_from_either(home):
    both = fh.every(2)(fh.checkpoint("near")), fh.every(5)(fh.checkpoint(f"{home}/far", keep=None))
    with pytest.raises(ZeroDivisionError):
        count(20, *both, crash_at(9))
    with pytest.raises(ZeroDivisionError):
        count(20, *both, crash_at(13), resume="near")
    shutil.rmtree("near")
    with pytest.raises(FileExistsError, match=r"resume=\["):
        count(20, *both, resume="near")
    assert count(15, *both, noting(seen := []), resume=["near", f"{home}/far"]).model.weight == 15
    assert (seen[0], steps_in(f"{home}/far")) == (11, [5, 10, 15])


def test_one_script_starts_a_branch_and_resumes_it(home):
    count(4, fh.checkpoint(trunk := f"{home}/trunk"))
    saver, seen = fh.checkpoint(branch := f"{home}/branch"), []
    for cut in (6, 0):
        count(8, saver, noting(seen), pause_at(cut), resume=[branch, trunk])
    assert (seen, steps_in(trunk), steps_in(branch)) == ([5, 6, 7, 8], [2, 3, 4], [6, 7, 8])
    with pytest.raises(ValueError, match="at least one"):
        count(1, resume=[])


def test_a_roll_back_reads_from_the_store(home):
    hooks = (
        fh.every(2)(fh.checkpoint(f"{home}/a", background=True)),
        fh.at(7)(fh.roll_back(f"{home}/a", margin=2)),
    )
    assert count(8, *hooks).model.weight == 5


SCORES = [5, 3, 4, math.nan, 1, 3, 2, 9]


def best_steps(folder):
    found = {name: load(f"{folder}/{name}") for name in names(folder) if name.startswith("best")}
    assert all(saved["model"]["weight"] == saved["step"] for saved in found.values())
    return found["best-m.pt"]["step"], sorted(saved["step"] for saved in found.values())


@pytest.mark.parametrize("cut", [crash_at(6), pause_at(3), pause_at(0)])
def test_the_best_three_are_held_once_each_and_averaged(home, cut):
    judge = scripted("m", SCORES), fh.save_best(folder := f"{home}/a", "m", mode="min", keep=3)
    saver = fh.at(2)(fh.checkpoint(folder))
    with pytest.raises(ZeroDivisionError) if cut.__name__ == "crash" else contextlib.nullcontext():
        count(8, *judge, saver, cut)
    state = count(
        8, *judge, saver, fh.at_end(fh.restore_best(folder, "m", average=True)), resume=folder
    )
    assert best_steps(folder) == (5, [2, 5, 7]) and state.model.weight.item() == pytest.approx(
        14 / 3
    )


def test_a_kill_between_the_copy_and_the_new_best_leaves_no_twin(home):
    judge = scripted("m", SCORES), fh.save_best(folder := f"{home}/a", "m", mode="min", keep=2)
    count(2, *judge, fh.checkpoint(folder))
    files, path = store(folder)
    files.cp_file(f"{path}/best-m.pt", f"{path}/best-m.step-000000002.pt")
    count(2, *judge, resume=folder)
    assert best_steps(folder) == (2, [1, 2])
    with pytest.warns(UserWarning, match="another run"):
        count(1, *judge)
    assert {"best-m.1.pt", "best-m.step-000000001.1.pt"} < set(names(folder))


def test_several_files_load_as_their_mean(home):
    def step(state, batch):
        state.model(torch.randn(4, 3))
        state.model[3].bias.data.fill_(batch)

    run(fh.checkpoint(f"{home}/a"), 3, [1, 2, 6], step, new_state())
    fh.load_weights(
        [f"{home}/a/checkpoint-00000000{n}.pt" for n in (2, 1, 3)], model := new_state(1).model
    )
    assert (model[3].bias.item(), model[1].num_batches_tracked) == (3, 2)


def on_a_base(base=0, head=0):
    seed(base)
    body = nn.Sequential(nn.Linear(3, 200), nn.Linear(200, 200), nn.Linear(200, 2)).requires_grad_(
        False
    )
    seed(head)
    model = nn.Sequential(*body, nn.Linear(2, 1))
    return fh.State(model, torch.optim.Adam(model.parameters()))


def test_only_what_has_changed_is_saved_and_it_loads_onto_the_same_base_only(home):
    def train(state, *hooks, **options):
        def thaw(on):
            return fh.tap(lambda state, step: state.model[2].requires_grad_(on))

        poke = fh.at(3)(fh.tap(lambda state, step: state.model[0].bias.data.add_(1)))
        hook = fh.chain(
            fh.once_reached(1)(thaw(True)),
            fh.once_reached(2)(thaw(False)),
            poke,
            fh.ema(0.5),
            *hooks,
        )
        return fh.fit(state, shuffled(), fh.backprop(mse), hook, max_steps=8, **options)

    best = fh.at(4)(
        fh.evaluate(lambda m: 1),
        fh.save_best(f"{home}/a", "val/loss", mode="min", trainable_only=True),
    )
    saver = fh.checkpoint(f"{home}/a", trainable_only=True)
    for head, cut in ((0, 4), (1, 6)):
        train(on_a_base(head=head), saver, best, pause_at(cut), resume=f"{home}/a")
    for name in ("checkpoint-000000006.pt", "best-val_loss.pt"):
        saved = load(f"{home}/a/{name}")
        assert (saved["format"], list(saved["model"])) == (
            3,
            ["0.bias", "2.weight", "2.bias", "3.weight", "3.bias"],
        )
        assert store(home)[0].size(store(f"{home}/a/{name}")[1]) < 100_000
        with pytest.raises(ValueError, match=r"another base model: the frozen 0\.weight"):
            fh.load_weights(f"{home}/a/{name}", on_a_base(base=1).model)
    resumed, whole = train(on_a_base(head=2), resume=f"{home}/a"), train(on_a_base())
    assert_same([resumed.model, resumed.extras], [whole.model, whole.extras])


def test_a_file_of_version_2_always_loads():
    nn.init.ones_((model := nn.Linear(2, 1)).weight.requires_grad_(False))
    state = run(fh.chain(), 3, state=fh.State(model), resume=ROOT / "tests/fixtures/version-2")
    assert state.memory == {"odd": {"__fnhooks__": 2**3000}} and model.bias == 7


def test_a_store_that_is_away_is_an_error_and_the_run_goes_on_when_it_is_back(bucket, line):
    def cut(state, step):
        line.up = False

    with pytest.raises(OSError, match="raised in checkpoint"):
        count(9, fh.checkpoint(bucket, keep=1), fh.at(4)(fh.tap(cut)), resume=bucket)
    seen = []
    for use in (
        lambda: count(9, noting(seen), resume=bucket),
        lambda: count(9, noting(seen), resume=[bucket, "other"]),
        lambda: count(9, noting(seen), fh.every(99)(fh.checkpoint(bucket))),
        lambda: fh.load_weights(f"{bucket}/checkpoint-000000003.pt", counter_state().model),
    ):
        with pytest.raises(OSError) as raised:
            use()
        assert seen == [] and not isinstance(raised.value, FileNotFoundError)
    line.up = True
    assert count(5, fh.checkpoint(bucket), noting(seen), resume=bucket).model.weight == 5
    assert seen == [4, 5]


def test_a_missing_bucket_is_no_empty_folder(server):
    with pytest.raises(OSError, match="nosuch"):
        count(1, resume="s3://nosuch/run")


def test_keys_that_are_limited_to_a_prefix_will_do(bucket, line):
    line.forbidden = (b"HEAD /bucket ", b"GET /bucket ", b"GET /bucket?location")
    for steps in (2, 3):
        count(steps, fh.checkpoint(bucket), noting(seen := []), resume=bucket)
    assert seen == [3]


def test_a_store_that_fails_while_torch_loads_is_an_os_error(bucket, line):
    def state():
        return fh.State(nn.Sequential(*(nn.Embedding(3000, 1000) for _ in range(4))))

    run(fh.checkpoint(bucket), 1, state=state())
    line.downloaded = 0
    run(fh.chain(), 1, state=state(), resume=bucket)
    line.downloaded, line.ends_after = 0, line.downloaded - 5_000_000
    with pytest.raises(OSError) as raised:
        run(fh.chain(), 1, state=state(), resume=bucket)
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_sharded_resume_downloads_its_data_no_more_than_twice(bucket, line, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    def state():
        return fh.State(fully_shard(nn.Sequential(*(nn.Linear(500, 500) for _ in range(8)))))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run(fh.checkpoint(bucket), 1, state=state())
        line.downloaded = 0
        assert run(fh.chain(), 1, state=state(), resume=bucket).step == 1
    finally:
        dist.destroy_process_group()
    assert 8e6 < line.downloaded < 2 * 8e6


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://bucket//run", "a single slash"),
        ("s3:///", "a single slash"),
        ("s3:/bucket/run", "URL"),
        (Path("runs") / "s3://bucket/run", "URL"),
        ("sftp://127.0.0.1/run", "does not support sftp"),
        ("zip::s3://bucket/run.zip", "does not support zip::s3"),
    ],
)
def test_a_mangled_or_unsupported_url_is_refused_and_makes_no_folder(url, words):
    with pytest.raises(ValueError, match=words):
        count(1, fh.checkpoint(url))
    assert os.listdir() == []


def test_a_cache_never_serves_a_best_file_that_has_been_replaced(bucket):
    cached = f"simplecache::{bucket}"
    hooks = (
        scripted("m", [2, 1]),
        fh.save_best(cached, "m", mode="min"),
        fh.restore_best(cached, "m"),
    )
    assert count(2, *hooks).model.weight == 2


def test_a_file_url_of_this_host_is_that_folder(tmp_path):
    count(1, fh.checkpoint(f"file://localhost{tmp_path}/a"))
    assert os.listdir() == ["a"]


def test_the_driver_says_which_urls_are_one_folder(bucket):
    class Containers(fsspec.implementations.memory.MemoryFileSystem):
        protocol = "abfs"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("abfs://"))

    fsspec.register_implementation("abfs", Containers, clobber=True)
    one, two = (f"abfs://{name}@{uuid.uuid1().node}/run" for name in ("one", "two"))
    count(2, fh.checkpoint(one), fh.at(2)(fh.checkpoint(two)))
    assert (steps_in(one), steps_in(two)) == ([1, 2], [2])
    with pytest.raises(ValueError, match="would both use"):
        count(1, fh.checkpoint(bucket), fh.checkpoint(bucket.replace("s3:", "s3a:") + "/", keep=9))


def test_a_kill_in_mid_upload_leaves_the_checkpoint_before(bucket, line):
    code = f"""
import torch, support, fnhooks as fh
model = torch.nn.Embedding(30_000, 1000)  # More than one part of an upload.
support.run(fh.checkpoint({bucket!r}, keep=1), 2, state=fh.State(model))
"""
    line.budget = 239_000_000
    child = start("-c", code)
    assert line.stalled.wait(100)
    child.kill()
    finish(child, -9)
    line.budget = None
    assert steps_in(bucket) == [1]
    first_part = store(bucket)[0].call_s3(
        "head_object",
        Bucket="bucket",
        Key=f"{bucket.rpartition('/')[2]}/checkpoint-000000001.pt",
        PartNumber=1,
    )
    assert first_part["ContentLength"] == 112 * 2**20  # 10,000 of them hold more than 1 TiB.
    assert run(fh.chain(), 0, state=fh.State(nn.Embedding(30_000, 1000)), resume=bucket).step == 1


def test_ranks_save_and_resume_a_sharded_model(bucket):
    finish(start(*torchrun(), rank_jobs.__file__, "in_a_bucket", bucket))
    held = sorted({name.split("/")[2] for name in store(bucket)[0].find(bucket) if name[-1] != "/"})
    assert [name.endswith("shards") for name in held] == [False, True] * 2
    fh.load_weights(f"{bucket}/checkpoint-000000008.pt", model := rank_jobs.mlp())
    assert_same(dict(model.state_dict()), load(os.path.abspath("whole.pt")))


@pytest.mark.parametrize(
    "build",
    [
        fh.jsonl,
        fh.tensorboard,
        fh.stop_on_file,
        fh.debug_shell,
        lambda url: fh.profile(url, steps=1),
        lambda url: fh.jsonl(Path(url) / "log"),
    ],
)
def test_a_url_is_refused_where_it_cannot_work(build):
    with pytest.raises(ValueError, match="local path") as raised:
        build("s3://me:hunter2@bucket/a?token=hunter2")
    assert "hunter2" not in str(raised.value) and os.listdir() == []


def test_secrets_stay_out_of_reprs_messages_and_files(server):
    secret = "hunter" + "2"
    with pytest.raises(OSError) as raised:
        count(1, hook := fh.checkpoint(f"s3://me:{secret}@bucket/a?token={secret}"))
    assert secret not in repr(hook) + "".join(traceback.format_exception(raised.value))
    count(1, fh.checkpoint(url := f"memory://{uuid.uuid4().hex}?token={secret}"), resume=url)
    files, path = store(url.partition("?")[0])
    assert secret.encode() not in files.cat_file(f"{path}/checkpoint-000000001.pt")


def test_a_missing_driver_is_named_when_the_hook_is_built():
    assert not importlib.util.find_spec("gcsfs")
    with pytest.raises(ImportError, match="gcsfs"):
        fh.checkpoint("gs://bucket/run")
    with pytest.raises(ValueError, match="no protocol 's4'"):
        fh.checkpoint("s4://bucket/run")


@pytest.mark.filterwarnings("ignore:fnhooks.*is from another run")
@pytest.mark.parametrize("name", ["run[1]", "run*"])
def test_a_folders_name_is_never_taken_for_a_pattern(home, name):
    files, path = store(home)
    shards = "checkpoint-000000009.pt.0123abcd.shards", "best-m.pt.0123abcd.shards"
    for folder in ("run1", name):
        count(1, scripted("m", [1]), fh.save_best(f"{home}/{folder}", "m", mode="min"))
    for folder, held in itertools.product(("run1", name), shards):
        files.makedirs(f"{path}/{folder}/{held}", exist_ok=True)
        with files.open(f"{path}/{folder}/{held}/piece", "wb") as file:
            file.write(b"0")
    before, mine = sorted(files.find(f"{path}/run1")), f"{home}/{name}"
    count(1, scripted("m", [2]), fh.save_best(mine, "m", mode="min"), fh.checkpoint(mine))
    assert sorted(files.find(f"{path}/run1")) == before
    assert sorted(found.partition(f"{name}/")[2] for found in files.find(f"{path}/{name}")) == [
        "best-m.1.pt",
        "best-m.1.pt.0123abcd.shards/piece",
        "best-m.pt",
        "checkpoint-000000001.pt",
    ]


def test_a_url_with_blanks_round_it_is_still_that_url():
    url = f"memory://{uuid.uuid4().hex}"
    count(1, fh.checkpoint(f" {url}\n"))
    assert steps_in(url) == [1] and not os.listdir()


def contents(url):
    files, path = store(url)
    return {name: files.cat_file(name) for name in files.find(path)}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kind", ["s3", "memory"])
@pytest.mark.filterwarnings("ignore:fnhooks.*cannot write the record")
def test_the_newer_of_two_live_jobs_owns_the_prefix(kind, background, request):
    url = request.getfixturevalue("bucket") if kind == "s3" else f"memory://{uuid.uuid4().hex}"
    left_by_newer = {}

    def job(steps, *hooks):
        saver = fh.every(2)(fh.checkpoint(url, keep=1, background=background))
        count(steps, fh.run_record(url), saver, *hooks, resume=url)

    def newer(state, step):
        wait_for(lambda: steps_in(url) == [2])
        job(4)
        left_by_newer.update(contents(url))

    with pytest.raises(RuntimeError, match="newer run has taken"):
        job(9, fh.at(3)(fh.tap(newer)))
    assert contents(url) == left_by_newer
    assert names(url) == ["checkpoint-000000004.pt", "run.json"]


def test_an_older_job_does_not_replace_the_best_file(bucket):
    def judge(scores):
        return scripted("m", scores), fh.save_best(bucket, "m", mode="min")

    newer = fh.at(1)(fh.tap(lambda state, step: count(1, *judge([7]))))
    with pytest.raises(RuntimeError, match="newer run has taken"):
        count(1, newer, *judge([1]))
    assert load(f"{bucket}/best-m.pt")["value"] == 7


def test_a_job_that_is_refused_at_its_start_leaves_the_live_one_its_prefix(bucket):
    saver = fh.checkpoint(bucket, keep=1)

    def start_others(state, step):
        with pytest.raises(FileExistsError):
            count(1, fh.checkpoint(bucket))
        with pytest.raises(RuntimeError, match="another live run"):
            count(1, saver, resume=bucket)

    count(3, saver, fh.at(2)(fh.tap(start_others)))
    assert names(bucket) == ["checkpoint-000000003.pt"]


@pytest.mark.parametrize("lacking", ["cp_file", "rm_file"])
def test_a_driver_that_cannot_copy_or_remove_is_refused_by_name_before_a_step(lacking):
    def missing(*args, **kwargs):
        raise NotImplementedError

    base = fsspec.implementations.memory.MemoryFileSystem
    fsspec.register_implementation("poor", type("Poor", (base,), {lacking: missing}), clobber=True)
    with pytest.raises(ValueError, match="Poor, the driver"):
        count(1, noting(seen := []), fh.checkpoint(f"poor://{uuid.uuid4().hex}"))
    assert seen == []


def test_another_runs_checkpoints_are_neither_pruned_nor_overwritten(home):
    count(4, fh.checkpoint(f"{home}/other", keep=None))
    files, path = store(home)

    def copy_in(state, step):
        for name in ("checkpoint-000000001.pt", "checkpoint-000000004.pt"):
            files.cp_file(f"{path}/other/{name}", f"{path}/a/{name}")

    saver = fh.every(2)(fh.checkpoint(f"{home}/a", keep=1))
    with pytest.warns(UserWarning, match="another run"):
        count(6, saver, fh.at(3)(fh.tap(copy_in)))
    assert names(f"{home}/a") == [f"checkpoint-00000000{end}.pt" for end in ("1", "4.1", "6")]


def test_a_file_that_is_rewritten_keeps_its_permissions():
    paths = [Path("a/best-m.pt"), Path("a/run.json")]
    restrict = fh.at(1)(fh.tap(lambda state, step: [path.chmod(0o640) for path in paths]))
    judge = scripted("m", [2, 1]), fh.save_best("a", "m", mode="min")
    count(2, fh.run_record("a"), *judge, restrict)
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o640, 0o640]
    assert torch.load(paths[0])["step"] == 2
