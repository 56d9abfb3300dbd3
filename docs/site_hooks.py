"""For MkDocs: the README is the site's first page, and the examples can be opened from it."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for example in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{example.name}.txt", abs_src_path=example))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/").replace(".py)", ".py.txt)")
