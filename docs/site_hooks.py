"""For MkDocs: the README is the site's first page, and the docstrings and examples are added."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def api_page():
    """The docstring of each name of the reference, under the same headings."""
    lines = ["# Docstrings"]
    reference = (ROOT / "docs/reference.md").read_text()
    for heading, name in re.findall(r"^(## .*)|^- `([\w.]+)", reference, re.MULTILINE):
        options = "\n    options:\n      members: false" if name == "Trigger" else ""
        lines.append(heading or f"::: fnhooks.{name}{options}")
    return "\n\n".join(lines)


def on_files(files, config):
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "api.md", content=api_page()))
    for example in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{example.name}.txt", abs_src_path=example))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/").replace(".py)", ".py.txt)")
