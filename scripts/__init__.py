"""Generators and checks that the Makefile runs."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
