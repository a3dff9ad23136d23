"""Builds Sidestep's image with `make image` and buildah, on a base packed from this Python.

The base and a folder of wheels stand in for a container registry and PyPI. So the build itself needs no
network, and none of this machine's pip settings gets into it.
"""

import hashlib
import re
import resource
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pip

from scripts import ROOT, VERSION
from scripts.debian import cached, run
from scripts.release import LOCAL_REPOSITORY
from tests.nodes.image_archives import write_image
from tests.nodes.programs import Programs

_UNUSED = re.compile(r"site-packages|test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|config-.*")
# A manylinux wheel may link to these without bringing them.
_MANYLINUX = ("libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1")
_CONTAINERS_CONF = """[engine]
helper_binaries_dir = ["{home}/lib/podman"]
[network]
network_config_dir = "{folder}/networks"
"""


def build_image(folder: Path, programs: Programs) -> Path:
    """Return the image as an archive, under the name that the chart has by default."""
    archive, name = folder / "sidestep.tar", f"{LOCAL_REPOSITORY}:{VERSION}"
    home = programs.buildah.parents[1]
    (settings := folder / "containers.conf").write_text(_CONTAINERS_CONF.format(home=home, folder=folder))
    # vfs and chroot need no overlay mount and no cgroup, so this works inside a container too.
    buildah = ["env", f"CONTAINERS_CONF={settings}", str(programs.buildah), "--storage-driver=vfs"]
    buildah += [f"--root={folder}/storage", f"--runroot={folder}/run"]
    policy = f"--signature-policy={home}/etc/containers/policy.json"
    flags = [policy, "--isolation=chroot", "--http-proxy=false", f"--volume={_wheels()}:/wheels:ro"]
    # By default buildah raises these limits, which root in a container may not do.
    for limit, number in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        flags += ["--ulimit={}={}:{}".format(limit, *resource.getrlimit(number))]
    flags += [f"--build-arg=PYTHON_IMAGE=docker-archive:{_base_image(folder, programs)}"]
    variables = [f"IMAGE={name}", f"BUILDER={shlex.join(buildah)}", f"BUILD_FLAGS={shlex.join(flags)}"]
    run(["make", "image", *variables], cwd=ROOT)
    run([*buildah, "push", policy, name, f"docker-archive:{archive}:{name}"])
    shutil.rmtree(folder / "storage")
    return archive


def _base_image(folder: Path, programs: Programs) -> Path:
    """Pack what the Dockerfile needs of the official Python image: `sh`, `python`, `python3` and `pip`."""
    interpreter, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    standard = [path for path in library.iterdir() if path.exists() and not _UNUSED.fullmatch(path.name)]
    (launcher := folder / "pip").write_text('#!/bin/sh\nexec python /usr/local/lib/pip "$@"\n')
    launcher.chmod(0o755)
    (settings := folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    files = {
        "/bin/sh": programs.busybox,
        "/etc/pip.conf": settings,
        "/usr/local/bin/pip": launcher,
        "/usr/local/bin/python": interpreter,
        "/usr/local/bin/python3": interpreter,
        "/usr/local/lib/pip": Path(pip.__file__).parent,
        **{f"/usr/local/lib/{library.name}/{path.name}": path for path in standard},
        **_shared_libraries([interpreter, *(library / "lib-dynload").glob("*.so")]),
    }
    config = {"Env": ["PATH=/usr/local/bin:/bin", "LD_LIBRARY_PATH=/usr/lib"]}
    return write_image(folder / "python.tar", "localhost/python:1", files, config)


def _shared_libraries(binaries: list[Path]) -> dict[str, Path]:
    text = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    found = {name: Path(path) for name, path in re.findall(r"(\S+) => (/\S+)", text)}
    found |= {name: found["libc.so.6"].with_name(name) for name in _MANYLINUX}
    loaders = {path: Path(path) for path in re.findall(r"^\t(/\S+) \(", text, re.M)}
    return {f"/usr/lib/{name}": path for name, path in found.items()} | loaders


def _wheels() -> Path:
    """Return a cached folder with the wheels of the pinned dependencies and of the build backend."""
    project, pins = tomllib.loads((ROOT / "pyproject.toml").read_text()), ROOT / "constraints.txt"
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    key = hashlib.sha256(repr((wanted, pins.read_text(), sys.version)).encode()).hexdigest()[:12]
    fetch = [sys.executable, "-m", "pip", "wheel", "--quiet", f"--constraint={pins}", *wanted]
    return cached(f"wheels-{key}", lambda to: run([*fetch, f"--wheel-dir={to}"]))
