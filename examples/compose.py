"""A Serve application that answers a recorded question aloud, with Parley and a step of its own.

With Parley running on this machine:

    cd examples
    serve run --address auto --name helpdesk --route-prefix /helpdesk --non-blocking --working-dir . compose:application
    curl localhost:8000/helpdesk --data-binary @../tests/clips/train.flac -o answer.wav
"""

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

NOTES = {"train": "Trains leave at ten past every hour.", "garden": "The garden opens at nine."}


def look_up(question: str) -> str:
    """The application's own step."""
    return " ".join(note for word, note in NOTES.items() if word in question.lower())


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Helpdesk:
    def __init__(self) -> None:
        self.parley = serve.get_app_handle("parley")

    async def __call__(self, request: Request) -> Response:
        question = await self.parley.transcribe.remote(await request.body())
        messages = [
            {"role": "system", "content": f"Answer in one sentence. {look_up(question.text)}"},
            {"role": "user", "content": question.text},
        ]
        answer = await self.parley.generate.remote(messages, max_tokens=48, temperature=0)
        return Response(await self.parley.speak.remote(answer.text), media_type="audio/wav")


application = Helpdesk.bind()
