"""A MkDocs hook. Pages link to files outside docs/, such as the examples; the site gets a page for each of them."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
FOLDER = "checkout"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files, config):
    pending = [(DOCS / file.src_uri, file.content_string) for file in files.documentation_pages()]
    while pending:
        source, text = pending.pop()
        for target in _targets(source, text):
            if not target.is_relative_to(DOCS) and files.get_file_from_path(_uri(target)) is None:
                content = _page(target)
                files.append(File.generated(config, _uri(target), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
                if target.suffix == ".md":
                    pending.append((target, content))
    return files


def on_page_markdown(markdown, page, config, files):
    uri = Path(page.file.src_uri)
    source = ROOT / uri.relative_to(FOLDER) if uri.is_relative_to(FOLDER) else DOCS / uri

    def relink(match):
        target = _resolve(source, match[0])
        return match[0] if target is None else Path(os.path.relpath(_uri(target), uri.parent)).as_posix()

    return LINK.sub(relink, markdown)


def _targets(source, text):
    return filter(None, (_resolve(source, link) for link in LINK.findall(text)))


def _resolve(source, link):
    """None for a broken link, which MkDocs then reports."""
    target = (source.parent / link).resolve()
    return target if target.exists() and target.is_relative_to(ROOT) else None


def _uri(target):
    if target.is_relative_to(DOCS):
        return target.relative_to(DOCS).as_posix()
    return f"{FOLDER}/{target.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _page(target):
    if target.suffix == ".md":
        return target.read_text("utf-8")
    listed = (
        sorted(path for path in target.iterdir() if path.suffix in (".py", ".toml")) if target.is_dir() else [target]
    )
    listings = [
        f'````{path.suffix[1:] or "text"} title="{path.name}"\n{path.read_text("utf-8")}````' for path in listed
    ]
    return "\n\n".join([f"# {target.relative_to(ROOT).as_posix()}", *listings])
