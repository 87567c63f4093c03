import gc
import importlib
import sys
import textwrap

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are small, and the tests run side by side


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a one-module distribution with a `core.plugins` entry point, laid out as pip would."""
    site = tmp_path / "site-packages"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    modules = []

    def install(distribution, source, entry=None, requires="core-quant"):
        module = distribution.replace("-", "_")
        modules.append(module)
        (site / f"{module}.py").write_text(textwrap.dedent(source))
        info = site / f"{module}-1.0.dist-info"
        info.mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\nRequires-Dist: {requires}\n"
        (info / "METADATA").write_text(metadata)
        (info / "entry_points.txt").write_text(f"[core.plugins]\n{entry or module} = {module}\n")
        importlib.invalidate_caches()

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def pytest_collection_finish():
    """Spares the garbage collector a walk through all of torch, which it would take every few tests."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
