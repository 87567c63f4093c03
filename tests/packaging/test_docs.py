import re
import tomllib
from pathlib import Path

import layers_by_target
import pytest

import core

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [
    pytest.param(block, id=page.name)
    for page in PAGES
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("block", BLOCKS)
def test_python_blocks_run(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block, {"__name__": "__main__"})


def test_the_tutorial_shows_the_example_package_whole():
    tutorial = (ROOT / "docs/writing-a-target.md").read_text("utf-8")
    for name in ("pyproject.toml", "acme_target.py"):
        assert (ROOT / "examples/acme_target" / name).read_text("utf-8") in tutorial


@pytest.mark.long
def test_the_table_of_layers_is_what_the_plugins_say():
    assert {*layers_by_target.LAYERS, "QuantLayer", "WeightedLayer"} == set(core.nn.__all__)
    assert layers_by_target.PAGE.read_text("utf-8") == layers_by_target.page()


def test_links_lead_to_files():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_tables_of_the_readme_and_the_index_list_every_page():
    listed = {
        (page.parent / link).resolve()
        for page in (ROOT / "README.md", ROOT / "docs/index.md")
        for row in re.findall(r"^\|.*", page.read_text("utf-8"), re.MULTILINE)
        for link in re.findall(r"\]\(([^)#]+)", row)
    }
    assert [page for page in PAGES[1:] if page.parent.name != "api" and page.resolve() not in listed] == []


@pytest.mark.parametrize(
    "project", [ROOT, *sorted(path.parent for path in ROOT.glob("plugins/**/pyproject.toml"))], ids=lambda p: p.name
)
def test_each_distribution_has_the_licence(project):
    """A build cannot reach outside its project's folder, so each plugin has a copy."""
    metadata = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))["project"]
    assert (metadata["license"], metadata["license-files"]) == ("Apache-2.0", ["LICENSE"])
    assert (project / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_pre_commit_runs_the_pinned_ruff():
    pins = set(re.findall(r"ruff==[\d.]+", (ROOT / ".pre-commit-config.yaml").read_text("utf-8")))
    assert pins == set(re.findall(r"ruff==[\d.]+", (ROOT / "constraints.txt").read_text("utf-8")))
