"""Builds the core and the plugins in these folders, and installs the wheels by path, never by a name from an index."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
projects = [path.parent for name in sys.argv[1:] for path in sorted((ROOT / "plugins" / name).rglob("pyproject.toml"))]


def python(*arguments):
    subprocess.run([sys.executable, "-m", *arguments], check=True)


with tempfile.TemporaryDirectory() as dist:
    for source in (ROOT, *projects):
        python("build", "--wheel", "--no-isolation", "--outdir", dist, source)
    wheels = list(Path(dist).glob("*.whl"))
    python("pip", "uninstall", "--quiet", "--yes", *[wheel.name.partition("-")[0] for wheel in wheels])
    python("pip", "install", "--quiet", "--no-compile", *wheels)
