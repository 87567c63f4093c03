"""Installs the wheels in a folder by their paths, so that pip cannot take a package of the same name from an index."""

import subprocess
import sys
from pathlib import Path

subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *Path(sys.argv[1]).glob("*.whl")], check=True)
