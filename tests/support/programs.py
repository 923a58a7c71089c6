"""Other projects' programs that some tests use as judges."""

import os
import shutil
from pathlib import Path

import pytest


def program(name):
    """From PATH, or from the environment that `.ci/tools` makes."""
    tools = Path(os.environ.get("PARLEY_TOOLS", Path(__file__).parents[2] / ".tools"), "bin")
    return (
        shutil.which(name) or shutil.which(name, path=tools) or pytest.skip(f"{name} is not installed: see .ci/tools")
    )
