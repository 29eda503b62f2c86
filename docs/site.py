"""Hooks for MkDocs: the README is the front page, and the examples and notebooks come along."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files: Any, config: Any) -> None:
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File("CHANGELOG.md", str(ROOT), config.site_dir, False))
    for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("notebooks/*.ipynb")]:
        files.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, False))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../", "](")
