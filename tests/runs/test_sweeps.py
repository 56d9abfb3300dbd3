"""`python -m fnhooks` on a folder of runs."""

import cProfile
import json
import pstats
import re
from pathlib import Path

import fsspec
import pytest
from support import echo, finish, run, start

import fnhooks as fh
from fnhooks.__main__ import main


def open_to_write(path):
    store, path = fsspec.url_to_fs(path, auto_mkdir=True)
    return store.open(path, "w")


def write_record(folder, config=None, **entries):
    record = {"status": "ended", "step": 1, "best": {}, "config": config, "attempts": []}
    with open_to_write(f"{folder}/run.json") as file:
        json.dump(record | entries, file)


def listed(capsys, *words, code=0):
    """The names in the table, and what went to stderr."""
    assert main(words) == code
    out, errors = capsys.readouterr()
    return [line.split()[0] for line in out.splitlines()[1:]], errors


@pytest.mark.parametrize("root", ["sweep", "memory://depths/sweep"])
def test_runs_are_found_at_any_depth_among_other_files(root, capsys):
    run(fh.chain(fh.run_record(f"{root}/a"), fh.checkpoint(f"{root}/a/saves")), 1, step=echo)
    run(fh.checkpoint(f"{root}/b/seed=0/x[1]"), 1, step=echo)
    write_record(f"{root}/a/cooldown")
    write_record(f"{root}/.trash/c")
    for name in ["notes.txt", "logs/1.out", "run.json", "other_tool/run.json"]:
        with open_to_write(f"{root}/{name}") as file:
            file.write('{"status": "COMPLETED"}')
    expected = [f"{root}/{name}" for name in ("a", "a/cooldown", "b/seed=0/x[1]")]
    assert listed(capsys, root) == (expected, "")
    assert listed(capsys, f"{root}/") == (expected, "")
    assert listed(capsys, f"{root}/a", f"{root}/notes.txt", f"{root}/b") == (expected[::2], "")


def test_links_are_followed_once_and_never_upwards(capsys):
    for folder in ("sweep/z", "disk/moved", "unrelated"):
        write_record(folder)
    links = {"latest": "z", "z/loop": "..", "up": "..", "self": "self", "far": "../disk"}
    for name, target in links.items():
        Path("sweep", name).symlink_to(target)
    assert listed(capsys, "sweep") == (["sweep/far/moved", "sweep/z"], "")
    assert listed(capsys, "sweep/self", "disk") == (["disk/moved"], "")


def test_a_damaged_record_is_told_and_the_other_rows_are_printed(capsys):
    write_record("sweep/a")
    write_record("sweep/b", step="many")
    write_record("sweep/c")
    Path("sweep/c/run.json").write_text("{")
    names, errors = listed(capsys, "sweep", code=1)
    assert names == ["sweep/a"]
    assert re.fullmatch(r".*sweep/b: .*'step'.*\n.*sweep/c: .*\n", errors)


def test_files_alone_are_an_error(capsys):
    write_record("a")
    assert "FOLDER must be a folder" in listed(capsys, "a/run.json", code=1)[1]


@pytest.mark.parametrize(
    ("column", "order"),
    [
        ("run", "abcd"),
        ("step", "dcba"),
        ("time", "bacd"),
        ("opt.lr", "cbad"),
        ("name", "dbac"),
        ("best loss", "bdac"),
        ("loss", "bdac"),
        ("seed", "abcd"),
    ],
)
def test_sorting_goes_by_value_with_missing_values_last(column, order, capsys):
    rows = {
        "a": (100, 120, {"opt": {"lr": 10}, "name": "y"}, {"loss": {"value": "nan"}}),
        "b": (20, 9, {"opt": {"lr": 9.5}, "name": "x"}, {"loss": {"value": 9000.0}}),
        "c": (9, 7200, {"opt": {"lr": "1e-3"}, "name": None}, {}),
        "d": (3, None, {"name": 5}, {"loss": {"value": 10000.0}}),
    }
    for name, (step, seconds, config, best) in rows.items():
        write_record(f"s/{name}", config | {"seed": 0}, step=step, seconds=seconds, best=best)
    expected = [f"s/{name}" for name in order]
    assert listed(capsys, "s", "--sort", column) == (expected, "")
    assert main(["s", "--json", "--sort", column]) == 0
    assert [one["folder"] for one in json.loads(capsys.readouterr().out)] == expected


def test_an_unknown_column_is_an_error_that_lists_the_columns(capsys):
    write_record("s/a", {"lr": 1})
    write_record("s/b", {"lr": 2})
    names, errors = listed(capsys, "s", "--sort", "rate", code=2)
    assert not names and re.search(r"--sort must be one of 'run', .*'lr'.*, got 'rate'", errors)


def test_the_work_for_a_table_is_in_proportion_to_its_runs(capsys):
    calls = []
    for count in (10, 100):
        for index in range(count):
            write_record(f"{count}/{index}", {f"key{key}": index % 10 for key in range(20)})
        with cProfile.Profile() as profile:
            main([str(count), "--sort", "key0"])
        calls.append(pstats.Stats(profile).total_calls)
        assert len(capsys.readouterr().out.splitlines()) == count + 1
    assert calls[1] < 11 * calls[0]


@pytest.mark.parametrize(
    ("word", "shown"),
    [("--version", fh.__version__), ("--help", "FOLDER"), ("s", "s/b"), ("s/a", "attempt")],
)
def test_the_command_starts_without_torch(word, shown):
    run(fh.chain(fh.run_record("s/a", {"lr": 1}), fh.checkpoint("s/a")), 2, step=echo)
    write_record("s/b", {"lr": 2}, status="running")
    out, imports = finish(start("-X", "importtime", "-m", "fnhooks", word))
    assert shown in out
    assert "fnhooks.runs.table" in imports and not re.search(r"\| +torch\b", imports)


def test_a_checkpoint_that_is_newer_than_the_record_gives_the_row(capsys):
    run(fh.chain(fh.run_record("a"), fh.checkpoint("a")), 2)
    run(fh.checkpoint("a"), 5, resume="a")
    assert main(["a", "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert (found["step"], len(found["attempts"])) == (5, 1)
