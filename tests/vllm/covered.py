"""Prints a digest of the files that the vLLM tests vouch for, or with --list their names. It needs only Python."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The host imports the loader by its name, and vLLM does the same with some files of `on_vllm`.
PRODUCT = ("deployments/worker.py", "engines/text/loader.py", "engines/text/on_vllm/*.py")
TESTS = (
    "tests/conftest.py",
    "tests/engines/text/test_conformance.py",
    "tests/engines/text/test_agents.py",
    "tests/vllm/*.py",
    "tests/vllm/platform/vllm_torch_cpu/*.py",  # not the copies that pip leaves in `build`, which a clone lacks
)
UNIMPORTED = ("pyproject.toml", "tests/vllm/requirements.txt", "tests/vllm/environment")
# The worker loads these too, but vLLM's path does not pass through them.
BESIDE = ("engines/speech/", "engines/kernels/")


def covered() -> list[str]:
    product = _closure(PRODUCT, within=("",))
    tests = _closure(TESTS, within=("tests/",))
    return sorted({*product, *tests, *UNIMPORTED})


def _closure(patterns: tuple[str, ...], within: tuple[str, ...]) -> set[str]:
    """These files, and all that they import from the folders `within`."""
    found: set[str] = set()
    waiting = [path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern)]
    while waiting:
        name = waiting.pop()
        if name not in found and name.startswith(within) and not name.startswith(BESIDE):
            found.add(name)
            waiting += _imported_files(name)
    return found


def _imported_files(name: str) -> Iterator[str]:
    for module in _imported_modules(name):
        parts = module.removeprefix("parley.").split(".")  # `parley/app` and the like are links to the top
        for length in range(1, len(parts) + 1):
            stem = "/".join(parts[:length])
            yield from (file for file in (f"{stem}.py", f"{stem}/__init__.py") if (ROOT / file).is_file())


def _imported_modules(name: str) -> Iterator[str]:
    """Those inside functions too. A name that is no module does no harm."""
    for node in ast.walk(ast.parse((ROOT / name).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name.split("/")[: -node.level] if node.level else []
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def digest() -> str:
    whole = hashlib.sha256()
    for name in covered():
        whole.update(name.encode() + hashlib.sha256((ROOT / name).read_bytes()).digest())
    return whole.hexdigest()


if __name__ == "__main__":
    print("\n".join(covered()) if "--list" in sys.argv else digest())
