"""Fetches and builds while there is a network, then runs these tests without one. Arguments go to pytest."""

import os
import sys
import tempfile
from pathlib import Path

from sidestep.model.base.errors import SidestepError
from tests.nodes.image import build_image
from tests.nodes.isolation import run_isolated
from tests.nodes.programs import fetch_programs

try:
    programs = fetch_programs()
    with tempfile.TemporaryDirectory(prefix="sidestep-nodes-") as folder:
        # The lab's own clean-up dies with the PID namespace, so its files go where ours will find them.
        os.environ.update(TEST_IMAGE=str(build_image(Path(folder), programs)), TMPDIR=folder)
        sys.exit(
            run_isolated([sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent), *sys.argv[1:]])
        )
except SidestepError as error:
    sys.exit(f"test-nodes: {error}")
