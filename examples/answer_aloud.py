"""Answers each spoken question: arecord -t raw -f S16_LE -r 16000 | python examples/answer_aloud.py"""

import os

from parley import Client, Final

with Client() as client:
    for event in client.live(iter(lambda: os.read(0, 3200), b"")):
        if isinstance(event, Final):
            print("You:", event.text)
            print("Parley:", client.generate([{"role": "user", "content": event.text}], max_tokens=32).text)
