"""Installs each tool into a virtual environment of its own, in the user's cache."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TOOLS = sorted(file.stem for file in HERE.glob("requirements/*.txt"))


def python_of(tool):
    """Returns the interpreter that has the tool. It is installed anew when its pinned versions change."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix, pins = cache / "sidestep/peers" / tool, HERE / f"requirements/{tool}.txt"
    python, installed = prefix / "bin/python", prefix / "installed.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == pins.read_text()):
        print(f"Installing {tool} into {prefix}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", prefix], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-compile", "--no-deps", "-r", pins], check=True
        )
        installed.write_text(pins.read_text())
    return python
