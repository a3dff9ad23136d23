"""Installs the tools outside any test's time limit, then runs these tests. Arguments go to pytest."""

import subprocess
import sys

from tests.peers.environments import HERE, TOOLS, python_of

for tool in TOOLS:
    try:
        python_of(tool)
    except subprocess.CalledProcessError:
        sys.exit(f"test-peers: {tool} could not be installed; the cause is above")
sys.exit(subprocess.call([sys.executable, "-m", "pytest", "-v", str(HERE), *sys.argv[1:]]))
