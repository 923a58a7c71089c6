"""A continuation, ranked beams, and a streamed answer: python examples/generate.py"""

from parley import Client

with Client() as client:
    print(client.generate("The capital of France is", max_tokens=8).text)

    for text in client.generate("Thank you for", max_tokens=4, beam_width=3).texts:
        print(repr(text))

    for piece in client.stream([{"role": "user", "content": "Name a colour."}], max_tokens=16):
        print(piece, end="", flush=True)
    print()
