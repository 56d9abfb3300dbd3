"""What mypy and pyright make of a user's program."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, finish, start

USES = Path(__file__).with_name("uses.py")
WRONG = {n for n, line in enumerate(USES.read_text().splitlines(), 1) if line.endswith("# wrong")}


@pytest.fixture
def files():
    """The uses, and the README's first example."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    Path("readme.py").write_text(example[1])
    return shutil.copy(USES, "uses.py"), "readme.py"


def test_strict_mypy_flags_the_wrong_uses_alone(files, monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    # With the options of `make lint`, its cache spares the reading of torch.
    options = [f"--config-file={ROOT / 'pyproject.toml'}", f"--cache-dir={ROOT / '.mypy_cache'}"]
    out, _ = finish(start("-m", "mypy", *options, *files), code=1)
    flagged = re.findall(r"(\w+)\.py:(\d+): error", out)
    assert set(flagged) == {("uses", str(line)) for line in WRONG}, out


def test_pyright_flags_the_wrong_uses_alone(files, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks for a newer release.
    Path("pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    options = ["--outputjson", "--pythonpath", sys.executable]
    out, _ = finish(start("-m", "pyright", *options, *files), code=1)
    errors = [one for one in json.loads(out)["generalDiagnostics"] if one["severity"] == "error"]
    flagged = {(Path(one["file"]).stem, one["range"]["start"]["line"] + 1) for one in errors}
    unexpected = [one for one in errors if one["range"]["start"]["line"] + 1 not in WRONG]
    assert flagged == {("uses", line) for line in WRONG}, unexpected
