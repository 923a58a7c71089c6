import sys
from pathlib import Path

from parley.cli import main

# `python -m` puts the current folder first on the path, where an `app.py` would shadow ours.
if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
    del sys.path[0]
main()
