"""Sidestep steers workloads off nodes that cannot start their pods."""

from sidestep import _compat

_compat.install()
