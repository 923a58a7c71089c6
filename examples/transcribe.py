"""A recording's words with their times: python examples/transcribe.py FILE"""

import sys

from parley import Client

with Client() as client:
    for word in client.transcribe(sys.argv[1]).words:
        print(f"{word.start:6.2f} {word.end:6.2f} {word.word}")
