"""Builds the core and the named plugins, and installs the wheels by their paths, never by a name from an index."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
plugins = sys.argv[1:]


def python(*arguments):
    subprocess.run([sys.executable, "-m", *arguments], check=True)


with tempfile.TemporaryDirectory() as dist:
    for source in (ROOT, *[ROOT / "plugins" / name for name in plugins]):
        python("build", "--wheel", "--no-isolation", "--outdir", dist, source)
    python("pip", "uninstall", "--quiet", "--yes", "core-quant", *[f"core-plugin-{name}" for name in plugins])
    python("pip", "install", "--quiet", "--no-compile", *Path(dist).glob("*.whl"))
