"""`python -m fnhooks --plot`."""

import math
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import finish, start

import fnhooks as fh
from fnhooks.__main__ import main
from fnhooks.runs.curves import labels


def train(folder, losses, log=None, config=None, saves=""):
    log = log or f"{folder}/metrics.jsonl"
    hooks = [fh.run_record(folder, config), fh.log(fh.jsonl(log))]
    if saves is not None:
        hooks.append(fh.checkpoint(f"{folder}/{saves}"))
    fh.fit(fh.State(), losses, lambda state, loss: loss, fh.chain(*hooks))


@pytest.fixture
def drawn(monkeypatch):
    """Draw the loss of `runs`, and give the line of each label in the picture that was saved."""
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: figures.append(a[0]) or savefig(*a, **k))

    def draw():
        assert main(["runs", "--plot", "loss", "--out", "new/a.png"]) == 0
        assert Path("new/a.png").read_bytes().startswith(b"\x89PNG")
        (axes,) = figures[-1].axes
        names = [text.get_text() for text in axes.get_legend().get_texts()]
        return dict(zip(names, axes.lines, strict=True))

    return draw


def values(lines):
    return {name: list(line.get_ydata()) for name, line in lines.items()}


def test_each_run_gets_its_own_log_wherever_that_is(drawn):
    train("runs/a", [9.0])
    Path("runs/a/metrics.jsonl").rename("runs/a/metrics.1.jsonl")
    Path("runs/a/metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    train("runs/b", [2.0], log="runs/b/logs/lr0.1.jsonl", saves=None)
    train("runs/c", [3.0], log="shared.log")
    with pytest.warns(UserWarning, match="another run"):
        train("runs/d", [4.0], log="shared.log", saves="saves")
    train("old", [5.0], log="old/train.log")
    Path("old").rename("runs/e")
    for path in Path("runs/a").glob("*.pt"):
        path.unlink()
    assert values(drawn()) == {f"runs/{name}": [n] for n, name in enumerate("abcde", start=1)}


def test_nulls_leave_gaps_bad_lines_are_skipped_and_runs_without_values_are_named(drawn, capsys):
    train("runs/a", [1.0, math.nan, 3.0], saves=None)
    with open("runs/a/metrics.jsonl", "ab") as file:
        file.write(b'# \xff\n[1]\n{"step": 4, "loss": "x"}\n{"step": 5, "lo')
    train("runs/b", [math.nan], saves=None)
    train("runs/c", [1.0])
    Path("runs/c/metrics.jsonl").unlink()
    lines = drawn()
    assert values(lines) == {"runs/a": pytest.approx([1, math.nan, 3, math.nan], nan_ok=True)}
    assert lines["runs/a"].get_marker() == "."
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "runs/b",
        "runs/c",
    ]


def test_labels_are_plain_text_in_the_order_of_the_last_values(drawn):
    train("runs/a", [1.0], config={"_tag": r"$\nothing{$", "same": 1})
    train("runs/b", [2.0], config={"_tag": "a\n\x1b", "same": 1})
    assert list(drawn()) == [r"_tag=a\n\x1b", r"_tag=$\nothing{$"]


def test_a_secret_in_a_stored_record_stays_out_of_the_labels(drawn):
    train("runs/a", [1.0], config={"api_key": None})
    train("runs/b", [2.0], config={"api_key": None})
    record = Path("runs/a/run.json")
    record.write_text(record.read_text().replace('"api_key": null', '"api_key": "hunter2hunter2"'))
    assert list(drawn()) == ["api_key=None", "api_key=***"]


def test_labels_stay_short_and_tell_the_runs_apart():
    def labelled(*configs):
        return labels([{"folder": f"r{n}", "config": config} for n, config in enumerate(configs)])

    assert labelled({"lr": 1}, {"lr": 1}, {"lr": 2}) == ["lr=1  r0", "lr=1  r1", "lr=2  r2"]
    many = labelled(*({f"key{k}": n for k in range(50)} for n in range(2)))
    assert many[1].startswith("key0=1") and len(many[1]) < 70


def test_a_misspelt_metric_a_bad_file_and_a_missing_extra_get_one_line(capsys, monkeypatch):
    train("runs/a", [1.0])
    assert main(["runs", "--plot", "los"]) == 2 and "'loss'" in capsys.readouterr().err
    assert main(["runs", "--plot", "loss", "--out", "a.doc"]) == 2
    assert "png" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["runs", "--plot", "loss"]) == 2 and "fnhooks[plot]" in capsys.readouterr().err
    Path("runs/a/metrics.jsonl").unlink()
    assert main(["runs", "--plot", "loss"]) == 2 and "jsonl" in capsys.readouterr().err


def test_drawing_needs_no_torch():
    train("runs/a", [1.0])
    code = "import sys, fnhooks.__main__ as m; m.main(); print(*sys.modules)"
    assert "torch" not in finish(start("-c", code, "runs", "--plot", "loss"))[0].split()
    assert Path("curves.png").exists()
