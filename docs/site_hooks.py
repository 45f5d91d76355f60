"""Adds to the site the pages that live elsewhere in the repository, and points links at their places in it."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PLACES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
PLACES |= {
    f"plugins/{p.parent.name}/README.md": f"plugins/{p.parent.name}.md" for p in ROOT.glob("plugins/*/README.md")
}


def on_files(files, config):
    for source, place in PLACES.items():
        files.append(File.generated(config, place, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    source = next((source for source, place in PLACES.items() if place == here), f"docs/{here}")

    def moved(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[1]))
        return (
            f"]({posixpath.relpath(PLACES.get(target, target.removeprefix('docs/')), posixpath.dirname(here) or '.')}"
        )

    return re.sub(r"\]\((?!https?:)([^)#]+\.(?:md|png))", moved, markdown)
