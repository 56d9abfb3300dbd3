"""The package as a whole: its docs, its imports and its types."""

import ast
import importlib
import inspect
import logging
import re
import textwrap
from unittest import mock

import pytest
from support import ROOT, finish, start

import fnhooks as fh
from fnhooks.__main__ import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [
    (module, name)
    for module in map(importlib.import_module, ("fnhooks", "fnhooks.online", "fnhooks.testing"))
    for name in module.__all__
]


def blocks(page):
    """Each Python block, with the output that the page shows right after it."""
    return re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_every_code_block_runs_and_prints_what_the_page_shows(page, capsys, caplog):
    names = {"__name__": "__main__"}
    for name in (None, "fnhooks"):  # These levels come back after the test.
        caplog.set_level(logging.getLogger(name).level, name)
    with mock.patch.object(logging.root, "handlers", []):  # As in a new process.
        for code, shown in blocks(page):
            capsys.readouterr()
            exec(compile(code, str(page), "exec"), names)
            assert not shown or capsys.readouterr().out == shown
    for words, shown in re.findall(r"\$ python -m fnhooks (.*?)\n(.*?)```", page.read_text(), re.S):
        capsys.readouterr()
        assert main(words.split()) == 0 and timeless(capsys.readouterr().out) == timeless(shown)


def timeless(table):
    return re.sub(r"\b[\d.]+s\b|\S+\+00:00|\b[0-9a-f]{8}\b(\+dirty)?", "", table).split()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, f"{page.name}: {anchor}"


def as_called(name, value):
    """A function or a class that users build, with its arguments and their defaults."""
    is_built = name in ("State", "Every", "At", "Between", "Logarithmic")
    if not (inspect.isfunction(value) or is_built):
        return name
    signature = inspect.signature(value)
    public = [one for one in signature.parameters.values() if not one.name.startswith("_")]
    if name == "State":  # The run fills in the other fields.
        return f"State({', '.join(one.name for one in public[:2])}, *, extras, ...)"
    bare = [one.replace(annotation=one.empty) for one in public]
    return name + re.sub(r"<.*?>", "...", str(inspect.Signature(bare))).replace("'", '"')


def test_the_reference_has_each_public_name_with_its_arguments():
    reference = (ROOT / "docs" / "reference.md").read_text()
    shown = re.findall(r"^- `(.*?)`: [A-Z].*\.$", reference, re.M)
    expected = [
        as_called(f"{module.__name__}.{name}".removeprefix("fnhooks."), getattr(module, name))
        for module, name in PUBLIC
    ]
    assert sorted(shown) == sorted(expected)


def test_the_docstring_of_every_public_function_has_every_argument():
    for module, name in PUBLIC:
        if inspect.isfunction(value := getattr(module, name)):
            for argument in inspect.signature(value).parameters:
                assert re.search(rf"^ +\**{argument}: ", value.__doc__, re.M), f"{name}: {argument}"


def test_every_public_function_and_class_has_a_doctest():
    for module, name in PUBLIC:
        if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value):
            assert ">>>" in value.__doc__, name


def test_a_fit_with_hooks_of_ones_own_loads_few_modules_and_none_that_saves_or_reports():
    code = """
        import sys, torch, fnhooks as fh
        assert [name for name in sys.modules if name.startswith("fnhooks")] == ["fnhooks"]
        model = torch.nn.Linear(1, 1)
        state = fh.State(model, torch.optim.Adam(model.parameters()))
        step = lambda state, x: model(x).sum().backward()
        hook = fh.every(2)(lambda state, step: (state, False))
        fh.fit(state, torch.utils.data.DataLoader(torch.ones(4, 1)), step, hook)
        print(*[name for name in sys.modules if name.startswith("fnhooks")])
    """
    loaded = finish(start("-c", textwrap.dedent(code)))[0].split()
    assert "fnhooks.loop" in loaded and len(loaded) <= 40
    assert not {"fnhooks.checkpoints", "fnhooks.logs", "fnhooks.runs"} & set(loaded)


def test_every_name_that_type_checkers_see_is_loaded_from_that_module():
    source = ast.parse(inspect.getsource(fh))
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    seen = {alias.name: node.module for node in imports for alias in node.names}
    del seen["TYPE_CHECKING"]
    assert sorted(seen) == sorted(fh.__all__) and set(seen) <= set(dir(fh))
    for name, module in seen.items():
        assert getattr(fh, name) is getattr(importlib.import_module(module), name)


def test_no_folder_takes_the_name_of_a_public_function():
    assert not {path.stem for path in (ROOT / "fnhooks").iterdir()} & set(fh.__all__)


def test_the_core_works_without_numpy_or_any_extra():
    hidden = ["numpy", "hypothesis", "tensorboard", "wandb", "IPython"]
    extras = """
        from fnhooks import testing
        assert testing.check_resume
        for use in (lambda: testing.check_hook, lambda: fh.tensorboard("a"),
                    lambda: fh.wandb("a"), lambda: fh.debug_shell("a", shell="ipython")):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    first = blocks(ROOT / "README.md")[0][0]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n{first}\n{first}"
    out, errors = finish(start("-c", code + textwrap.dedent(extras)))
    assert re.findall(r"fnhooks\[(\w+)\]", out) == ["hypothesis", "tensorboard", "wandb", "ipython"]
    assert "nothing to train" in errors
