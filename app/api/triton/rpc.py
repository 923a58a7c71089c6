"""KServe v2 over gRPC."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing
from typing import Any

import grpc

from parley.app import idle
from parley.app.api.triton import probes
from parley.app.api.triton.calls import Calls, parse, status_on_error
from parley.app.api.triton.kaldi.utterance import StreamConnection
from parley.app.api.triton.protocol import SERVICE, message
from parley.app.api.triton.service import Service
from parley.app.api.triton.tensors import DATATYPES, MAX_TENSORS, Answer, Inference, refuse_shared_memory, to_raw
from parley.app.http.allowance import Claim
from parley.app.options import bounded_json
from parley.app.options.validation import invalid
from parley.app.settings import host_and_port
from parley.app.tracing.record import Record, note_outcome
from parley.engines.types import Code, Failure, ParleyError, SetupError, report

MAX_IN_FLIGHT = 512  # unanswered requests of one stream; past that it is not read
OPEN_METHODS = "ServerLive", "ServerReady", "ModelReady"
EMPTY_FINAL = "triton_enable_empty_final_response"
_InferRequest = message("ModelInferRequest")
_StreamResponse = message("ModelStreamInferResponse")


async def listen(service: Service, calls: Calls) -> tuple[grpc.aio.Server, int]:
    """The ingresses of one node share the port, and the kernel spreads connections over them."""
    limits = service.settings.limits
    host = service.settings.grpc.host
    port = service.settings.grpc.port
    idle_ms = min(round(1000 * limits.idle_seconds), 2**31 - 1)
    options = {
        "grpc.max_receive_message_length": int(limits.body_mb * 2**20),
        "grpc.http2.max_ping_strikes": 0,  # clients may ping as often as they did with Triton
        "grpc.max_connection_idle_ms": idle_ms,  # with no call open; a client connects again by itself
        "grpc.keepalive_time_ms": idle_ms,  # so that a client that vanished in silence is noticed
        "grpc.http2.max_pings_without_data": 0,
    }
    server = grpc.aio.server(options=list(options.items()))
    methods = _Methods(service, calls)
    handlers = {method.name: methods.handler(method) for method in SERVICE.methods}
    inference = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
    server.add_generic_rpc_handlers([inference, probes.handler(service, calls)])
    try:
        port = server.add_insecure_port(host_and_port(host, port))
    except RuntimeError:
        raise SetupError(f"grpc: cannot listen on {host}:{port}.") from None
    await server.start()
    return server, port


class _Methods:
    """Has a method for each of the gRPC service's, under the same name. Each returns the fields of its response."""

    def __init__(self, service: Service, calls: Calls) -> None:
        self._service = service
        self._calls = calls

    def handler(self, method: Any) -> grpc.RpcMethodHandler:
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._stream)
        # Taken as a stream, so that the key is checked before the message is read, and the reading has a deadline.
        return grpc.stream_unary_rpc_method_handler(self._unary(method))

    def _unary(self, method: Any) -> Callable[[Any, Any], Awaitable[bytes]]:
        answer = self._answer_probe if method.name in OPEN_METHODS else self._answer

        async def handle(_requests: Any, context: Any) -> bytes:
            async with status_on_error(context, method.name):
                fields = await answer(method, context)
            response_type = message(method.output_type.name)
            return response_type(**fields).SerializeToString()

        return handle

    async def _stream(self, _requests: Any, context: Any) -> None:
        async with (
            status_on_error(context, "ModelStreamInfer"),
            self._calls.admitted(context, "ModelStreamInfer", "work") as record,
        ):
            await _InferStream(self._service, self._calls, context, record).run()

    async def _answer_probe(self, method: Any, context: Any) -> dict[str, Any]:
        request = parse(message(method.input_type.name), await self._calls.probe_message(context))
        return await getattr(self, method.name)(request)

    async def _answer(self, method: Any, context: Any) -> dict[str, Any]:
        infers = method.name == "ModelInfer"
        async with self._calls.admitted(context, method.name, "inference" if infers else "query") as record:
            tenant = record.tenant
            with closing(self._calls.allowance.claim(tenant)) as claim:
                async with self._calls.connections.arriving(tenant):
                    data = await self._calls.only_message(context)
                claim.grow_to(len(data))
                await self._calls.turns.wait(tenant, len(data))
                request = parse(message(method.input_type.name), data)
                if infers:
                    return await self.ModelInfer(request, tenant)
                return await getattr(self, method.name)(request)

    async def ServerLive(self, _: Any) -> dict[str, Any]:
        return {"live": True}

    async def ServerReady(self, _: Any) -> dict[str, Any]:
        return {"ready": await self._service.ready()}

    async def ServerMetadata(self, _: Any) -> dict[str, Any]:
        return self._service.server_metadata()

    async def ModelReady(self, request: Any) -> dict[str, Any]:
        try:
            return {"ready": await self._service.ready(request.name, request.version or None)}
        except ParleyError:  # for Triton's clients, a model that does not exist is one that is not ready
            return {"ready": False}

    async def ModelMetadata(self, request: Any) -> dict[str, Any]:
        return self._service.model_metadata(request.name, request.version or None)

    async def ModelConfig(self, request: Any) -> dict[str, Any]:
        return {"config": self._service.model_config(request.name, request.version or None)}

    async def ModelStatistics(self, request: Any) -> dict[str, Any]:
        return await self._service.model_statistics(request.name, request.version or None)

    async def RepositoryIndex(self, request: Any) -> dict[str, Any]:
        return {"models": await self._service.index(request.ready)}

    async def ModelInfer(self, request: Any, tenant: str) -> dict[str, Any]:
        async with aclosing(self._service.infer(read_request(request, tenant))) as answers:
            return _response(request.model_name, request.id, await anext(answers))


class _InferStream:
    """One call of `ModelStreamInfer`. Its requests start in the order that they came, and then run side by side."""

    def __init__(self, service: Service, calls: Calls, context: Any, record: Record) -> None:
        self._service = service
        self._calls = calls
        self._context = context
        self._record = record
        self._tenant = record.tenant
        self._connection = StreamConnection(self._fail)
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT - 1)  # a request begins before it waits for room
        self._writing = asyncio.Lock()
        self._unanswered = 0
        self._had_request = False  # since the idle timer last started
        self._errors_close = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        self._closing: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self._idle = idle.Timer(service.settings.grpc.idle_seconds, self._close_if_idle)

    async def run(self) -> None:
        serving = asyncio.create_task(self._serve())
        endings: list[asyncio.Future[Any]] = [serving, self._closing]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            serving.cancel()
            self._idle.cancel()
            for utterance in list(self._connection.utterances):
                utterance.cancel()
        if self._closing.done():
            failure = self._closing.result()
            raise ParleyError(failure.code, failure.message)
        serving.result()

    def _close_if_idle(self) -> None:
        if self._had_request or self._unanswered or self._connection.utterances:
            self._had_request = False
            self._idle.restart()
        else:
            seconds = self._service.settings.grpc.idle_seconds
            self._close(Failure(Code.IDLE_TIMEOUT, f"The stream had no request for {seconds:g} s."))

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as requests:
            while (data := await self._context.read()) is not grpc.aio.EOF:
                with self._record.child().as_current() as record:
                    await self._begin(data, requests, record)
                with self._connection.stalled():
                    await self._room.acquire()
        unfinished = list(self._connection.utterances)
        for utterance in unfinished:
            utterance.end(Code.INVALID_REQUEST, "has no result: its stream was closed before its END flag")
        await asyncio.gather(*(utterance.task for utterance in unfinished), return_exceptions=True)

    async def _begin(self, data: bytes, requests: asyncio.TaskGroup, record: Record) -> None:
        with self._connection.stalled():
            await self._calls.turns.wait(self._tenant, len(data))
        request_id = ""
        claim = self._calls.allowance.claim(self._tenant)
        try:
            request = parse(_InferRequest, data)
            request_id = request.id
            empty_final = EMPTY_FINAL in request.parameters and request.parameters[EMPTY_FINAL].bool_param
            inference = read_request(request, self._tenant)
            if "WAV_DATA" not in inference.inputs:  # audio waits on disk, and a refusal would leave a hole in it
                claim.grow_to(len(data))
            answers = self._service.infer(inference, self._connection)
        except Exception as error:
            claim.close()
            with self._connection.stalled():
                await self._fail(request_id, report(request_id, error), scheduled=False)
            self._room.release()
        else:
            self._had_request = True
            self._unanswered += 1
            relaying = requests.create_task(self._relay(answers, request.model_name, request_id, empty_final))
            record.hold()
            relaying.add_done_callback(lambda _: self._end(claim, record))

    def _end(self, claim: Claim, record: Record) -> None:
        record.release()
        claim.close()
        self._unanswered -= 1
        self._room.release()

    async def _relay(self, answers: AsyncGenerator[Answer], model: str, request_id: str, empty_final: bool) -> None:
        try:
            async with aclosing(answers):
                async for answer in answers:
                    if answer.last:
                        note_outcome("done")
                    if answer.outputs or (answer.last and empty_final):
                        await self._write(infer_response=_response(model, request_id, answer))
        except Exception as error:
            await self._fail(request_id, report(request_id, error))

    async def _fail(self, request_id: str, failure: Failure, scheduled: bool = True) -> None:
        """The error of a request that was refused before it was scheduled has no final flag."""
        note_outcome(failure.code)
        if self._errors_close:
            self._close(failure)
            return
        response: dict[str, Any] = {"id": request_id}
        if scheduled:
            response["parameters"] = _final_flag(True)
        await self._write(error_message=failure.message, infer_response=response)

    async def _write(self, **fields: Any) -> None:
        async with self._writing:
            try:
                async with idle.timeout(self._service.settings.limits.idle_seconds):
                    await self._context.write(_StreamResponse(**fields).SerializeToString())
            except TimeoutError:
                self._close(Failure(Code.IDLE_TIMEOUT, "The stream's responses were not being read."))
            except grpc.aio.BaseError:  # the call is gone, and its cancellation is on the way
                self._close(Failure(Code.UNAVAILABLE, "The stream broke."))

    def _close(self, failure: Failure) -> None:
        if not self._closing.done():
            self._closing.set_result(failure)


def read_request(request: Any, tenant: str = "") -> Inference:
    if max(len(request.inputs), len(request.outputs), len(request.parameters)) > MAX_TENSORS:
        raise invalid(f"A request may have {MAX_TENSORS} inputs, and as many outputs and parameters.")
    parameters = {}
    for key, value in request.parameters.items():
        kind = value.WhichOneof("parameter_choice")
        if kind and key != EMPTY_FINAL:
            parameters[key] = getattr(value, kind)
    outputs = [output.name for output in request.outputs]
    inference = Inference(request.model_name, request.model_version or None, request.id, parameters, outputs, tenant)
    for tensor in (*request.inputs, *request.outputs):
        refuse_shared_memory(tensor.parameters)
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise invalid(f"The request has {len(request.inputs)} inputs and {len(raw)} raw_input_contents.")
    listed = sum(len(values) for tensor in request.inputs for _, values in tensor.contents.ListFields())
    if listed > bounded_json.MAX_VALUES:
        raise invalid(f"The inputs' contents have more than the limit of {bounded_json.MAX_VALUES:,} values.")
    for number, tensor in enumerate(request.inputs):
        inference.add(tensor.name, tensor.datatype, tensor.shape, raw[number] if raw else _listed(tensor.contents))
    return inference


def _listed(contents: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(values for _, values in contents.ListFields()))


def _response(model: str, request_id: str, answer: Answer) -> dict[str, Any]:
    return {
        "model_name": model,
        "model_version": "1",
        "id": request_id,
        "parameters": _final_flag(answer.last),
        "outputs": [
            {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
            for name, tensor in answer.outputs.items()
        ],
        "raw_output_contents": [to_raw(tensor) for tensor in answer.outputs.values()],
    }


def _final_flag(last: bool) -> dict[str, Any]:
    return {"triton_final_response": {"bool_param": last}}
