"""KServe v2 over gRPC."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from app.access import Access
from app.settings import host_and_port
from app.triton.protocol import SERVICE, message
from app.triton.service import Service
from app.triton.tensors import DATATYPES, Answer, Inference, refuse_shared_memory, to_raw
from app.triton.utterance import Connection
from app.validation import invalid
from engines.types import Code, Failure, ParleyError, SetupError, report

MOST_IN_FLIGHT = 512  # unanswered requests of one stream; past that it is not read
OPEN_METHODS = "ServerLive", "ServerReady", "ModelReady"
EMPTY_FINAL = "triton_enable_empty_final_response"
STATUS = {
    Code.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Code.UNIMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    Code.CORRELATION_ID_IN_USE: grpc.StatusCode.ALREADY_EXISTS,
    Code.DISPLACED: grpc.StatusCode.ABORTED,
    Code.IDLE_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Code.DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    Code.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Code.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
}
_StreamResponse = message("ModelStreamInferResponse")


async def listen(service: Service, access: Access) -> tuple[grpc.aio.Server, int]:
    """The ingresses of one node share the port, and the kernel spreads connections over them."""
    limits, host, port = service.settings.limits, service.settings.grpc.host, service.settings.grpc.port
    idle_ms = min(round(1000 * limits.idle_seconds), 2**31 - 1)
    options = {
        "grpc.max_receive_message_length": int(limits.body_mb * 2**20),
        "grpc.http2.max_ping_strikes": 0,  # clients may ping as often as they did with Triton
        "grpc.max_connection_idle_ms": idle_ms,  # with no call open; a client connects again by itself
        "grpc.keepalive_time_ms": idle_ms,  # so that a client that vanished in silence is noticed
        "grpc.http2.max_pings_without_data": 0,
    }
    server = grpc.aio.server(options=list(options.items()), maximum_concurrent_rpcs=limits.connections)
    methods = _Methods(service, access)
    handlers = {
        # Taken as a stream, so that the key is checked before the message is read, and the reading has a deadline.
        method.name: grpc.stream_stream_rpc_method_handler(methods.stream)
        if method.server_streaming
        else grpc.stream_unary_rpc_method_handler(methods.unary(method))
        for method in SERVICE.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    try:
        port = server.add_insecure_port(host_and_port(host, port))
    except RuntimeError:
        raise SetupError(f"grpc: cannot listen on {host}:{port}.") from None
    await server.start()
    return server, port


class _Methods:
    """One for each of the service's, under its name. Each returns the fields of its response."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    def unary(self, method: Any) -> Callable[[Any, Any], Awaitable[bytes]]:
        async def handle(_requests: Any, context: Any) -> bytes:
            tenant = "" if method.name in OPEN_METHODS else await self._tenant(context)
            try:
                request = _parse(method.input_type.name, await self._only_message(context))
                infers = method.name == "ModelInfer"
                fields = await (self.ModelInfer(request, tenant) if infers else getattr(self, method.name)(request))
            except Exception as error:
                await _abort(context, report(method.name, error))
            return message(method.output_type.name)(**fields).SerializeToString()

        return handle

    async def stream(self, _requests: Any, context: Any) -> None:
        await _Stream(self._service, context, await self._tenant(context)).run()

    async def _only_message(self, context: Any) -> bytes:
        seconds = self._service.settings.limits.idle_seconds
        try:
            async with asyncio.timeout(seconds):
                data = await context.read()
        except TimeoutError:
            raise ParleyError(Code.IDLE_TIMEOUT, f"The request did not arrive within {seconds:g} s.") from None
        if data is grpc.aio.EOF:
            raise invalid("The call has no message, or one that is too large.")
        return data

    async def _tenant(self, context: Any) -> str:
        try:
            return self._access.tenant(dict(context.invocation_metadata()).get("authorization", ""))
        except ParleyError as error:
            await _abort(context, error.failure)
            raise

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


class _Stream:
    """Requests start in the order that they came, and then run side by side."""

    def __init__(self, service: Service, context: Any, tenant: str) -> None:
        self._service, self._context, self._tenant = service, context, tenant
        self._connection = Connection(self._fail)
        self._room = asyncio.Semaphore(MOST_IN_FLIGHT - 1)  # a request begins before it waits for room
        self._writing = asyncio.Lock()
        self._begun = self._answered = 0
        self._errors_close = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        self._closing: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        serving = asyncio.create_task(self._serve())
        try:
            either: list[asyncio.Future[Any]] = [serving, self._closing]
            seconds, begun = self._service.settings.grpc.idle_seconds, 0
            while not (await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
                if begun == self._begun == self._answered and not self._connection.utterances:
                    self._close(Failure(Code.IDLE_TIMEOUT, f"The stream had no request for {seconds:g} s."))
                begun = self._begun
        finally:
            serving.cancel()
            for utterance in list(self._connection.utterances):
                utterance.cancel()
        if self._closing.done():
            await _abort(self._context, self._closing.result())
        serving.result()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as requests:
            while (data := await self._context.read()) is not grpc.aio.EOF:
                await self._begin(data, requests)
                with self._connection.stalled():
                    await self._room.acquire()
        for utterance in (unfinished := list(self._connection.utterances)):
            utterance.end(Code.INVALID_REQUEST, "has no result: its stream was closed before its END flag")
        await asyncio.gather(*(utterance.task for utterance in unfinished), return_exceptions=True)

    async def _begin(self, data: bytes, requests: asyncio.TaskGroup) -> None:
        request_id = ""
        try:
            request = _parse("ModelInferRequest", data)
            request_id = request.id
            empty_final = EMPTY_FINAL in request.parameters and request.parameters[EMPTY_FINAL].bool_param
            answers = self._service.infer(read_request(request, self._tenant), self._connection)
        except Exception as error:
            with self._connection.stalled():
                await self._fail(request_id, report(request_id, error), scheduled=False)
            self._room.release()
        else:
            self._begun += 1
            requests.create_task(self._relay(answers, request.model_name, request_id, empty_final))

    async def _relay(self, answers: AsyncGenerator[Answer], model: str, request_id: str, empty_final: bool) -> None:
        try:
            async with aclosing(answers):
                async for answer in answers:
                    if answer.outputs or (answer.last and empty_final):
                        await self._write(infer_response=_response(model, request_id, answer))
        except Exception as error:
            await self._fail(request_id, report(request_id, error))
        finally:
            self._answered += 1
            self._room.release()

    async def _fail(self, request_id: str, failure: Failure, scheduled: bool = True) -> None:
        if not self._errors_close:
            flag = {"parameters": _final_flag(True)} if scheduled else {}
            await self._write(error_message=failure.message, infer_response={"id": request_id} | flag)
        else:
            self._close(failure)

    async def _write(self, **fields: Any) -> None:
        async with self._writing:
            try:
                async with asyncio.timeout(self._service.settings.limits.idle_seconds):
                    await self._context.write(_StreamResponse(**fields).SerializeToString())
            except TimeoutError:
                self._close(Failure(Code.IDLE_TIMEOUT, "The stream's responses were not being read."))
            except grpc.aio.BaseError:  # the call is gone, and its cancellation is on the way
                self._close(Failure(Code.UNAVAILABLE, "The stream broke."))

    def _close(self, failure: Failure) -> None:
        if not self._closing.done():
            self._closing.set_result(failure)


def _parse(kind: str, data: bytes) -> Any:
    try:
        return message(kind).FromString(data)
    except DecodeError:
        raise invalid(f"The message is not a valid {kind}.") from None


def read_request(request: Any, tenant: str = "") -> Inference:
    parameters = {
        key: getattr(value, kind)
        for key, value in request.parameters.items()
        if (kind := value.WhichOneof("parameter_choice")) and key != EMPTY_FINAL
    }
    outputs = [output.name for output in request.outputs]
    inference = Inference(request.model_name, request.model_version or None, request.id, parameters, outputs, tenant)
    for tensor in (*request.inputs, *request.outputs):
        refuse_shared_memory(tensor.parameters)
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise invalid(f"The request has {len(request.inputs)} inputs and {len(raw)} raw_input_contents.")
    for number, tensor in enumerate(request.inputs):
        data = raw[number] if raw else [value for _, values in tensor.contents.ListFields() for value in values]
        inference.add(tensor.name, tensor.datatype, tensor.shape, data)
    return inference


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


async def _abort(context: Any, failure: Failure) -> None:
    await context.abort(STATUS.get(failure.code, grpc.StatusCode.INVALID_ARGUMENT), failure.message)
