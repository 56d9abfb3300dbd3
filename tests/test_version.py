"""The version, which has one source."""

import json
import runpy
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version
from support import ROOT, run

import fnhooks as fh
from fnhooks.__main__ import main


def test_a_build_takes_its_version_from_the_file_that_the_package_imports():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "version" in settings["project"]["dynamic"]
    assert "version" not in settings["project"]
    source = ROOT / settings["tool"]["hatch"]["version"]["path"]
    assert runpy.run_path(str(source))["__version__"] == fh.__version__


def test_the_version_is_above_those_of_the_first_three_releases():
    assert Version(fh.__version__) >= Version("0.4.0")


def test_the_command_prints_the_version_without_a_folder(capsys):
    with pytest.raises(SystemExit) as exited:
        main(["--version"])
    assert exited.value.code == 0
    assert capsys.readouterr().out == f"fnhooks {fh.__version__}\n"


def test_the_record_has_the_version_of_the_code_that_ran_whatever_is_installed(monkeypatch):
    metadata = Path("other/fnhooks-0.0.1.dist-info/METADATA")
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Metadata-Version: 2.1\nName: fnhooks\nVersion: 0.0.1\n")
    monkeypatch.syspath_prepend(Path("other").resolve())
    run(fh.run_record("a"), 1)
    (attempt,) = json.loads(Path("a/run.json").read_text())["attempts"]
    assert attempt["versions"]["fnhooks"] == fh.__version__
