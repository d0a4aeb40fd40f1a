import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from harness.backends.modal.gateway import gateway

KEY = {"Authorization": "Bearer sesame"}


@asynccontextmanager
async def guarded(handler, port):
    """A client of the gateway, which stands in front of an engine that answers with `handler`."""
    async with (
        RawTestServer(handler) as engine,
        gateway(f"http://127.0.0.1:{engine.port}", "sesame", "127.0.0.1", port),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client,
    ):
        yield client, engine


async def first_event(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(b"data: 1\n\n")
    return response


@pytest.mark.parametrize("offered", [None, "", "sesame", "Bearer ", "Bearer sesam", "Bearer sesame2", "Bearer é"])
def test_nothing_reaches_the_engine_without_the_key(offered, port):
    seen = []

    async def engine(request):
        seen.append(request.path)
        return web.Response()

    async def scenario():
        async with guarded(engine, port) as (client, _):
            headers = {} if offered is None else {"Authorization": offered}
            return [(await client.get(path, headers=headers)).status for path in ("/v1/models", "/metrics", "/")]

    assert asyncio.run(scenario()) == [401] * 3
    assert seen == []


@pytest.mark.parametrize("expect100", [False, True])
def test_a_request_and_its_reply_pass_unchanged_except_for_the_key(port, expect100):
    body = b"x" * 3_000_000

    async def engine(request):
        same = await request.content.read() == body
        return web.json_response([request.raw_path, same, "Authorization" in request.headers], status=422)

    async def scenario():
        async with guarded(engine, port) as (client, _):
            reply = await client.post(
                "/v1/a%2Fb?n=1", data=aiohttp.BytesPayload(body), headers=KEY, expect100=expect100
            )
            return reply.status, await reply.json()

    assert asyncio.run(scenario()) == (422, ["/v1/a%2Fb?n=1", True, False])


def test_events_pass_as_they_come_and_a_client_that_leaves_ends_the_generation(port):
    cancelled = asyncio.Event()

    async def engine(request):
        await first_event(request)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def scenario():
        async with guarded(engine, port) as (client, _):
            reply = await client.post("/v1/completions", headers=KEY)
            assert await reply.content.readline() == b"data: 1\n"
            reply.close()
            await asyncio.wait_for(cancelled.wait(), 60)

    asyncio.run(scenario())


def test_an_engine_that_dies_does_not_look_like_a_finished_reply(port):
    async def engine(request):
        response = await first_event(request)
        request.transport.close()
        return response

    async def scenario():
        async with guarded(engine, port) as (client, server):
            with pytest.raises(aiohttp.ClientPayloadError):
                await (await client.post("/v1/completions", headers=KEY)).read()
            await server.close()
            assert (await client.get("/v1/models", headers=KEY)).status == 502

    asyncio.run(scenario())
