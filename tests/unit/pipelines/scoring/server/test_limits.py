"""The limits on a request's body, and on a connection under uvicorn on loopback."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading

import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from support import wait_until

from xdeepfm.pipelines.scoring.server import limits

POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
TEXT = st.text('[]{}"\\aé', max_size=6)
VALUES = st.recursive(
    TEXT, lambda v: st.lists(v, max_size=3) | st.dictionaries(TEXT, v, max_size=3)
)


def depth(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


def containers(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + sum(map(containers, inner))


@given(VALUES, st.integers(1, 9))
def test_nesting_is_measured_in_any_pieces(value, size):
    text, nesting = json.dumps(value).encode(), limits.NestingCounter()
    for start in range(0, len(text), size):
        nesting.add(text[start : start + size])
    assert (nesting.max_depth, nesting.containers) == (depth(value), containers(value))


def test_a_body_may_have_a_byte_order_mark_and_pythons_nan():
    body = '\ufeff{"rows": [{"price": NaN, "user": 123456789012345678901234567890}]}'.encode()
    (row,) = limits.parse_body(bytearray(body))["rows"]
    assert row["price"] != row["price"] and row["user"] == 123456789012345678901234567890


async def echo_length(request):
    body = await limits.read_body(request, 10**6)
    await asyncio.sleep(float(request.headers.get("pause", 0)))
    return Response(b"%*d" % (int(request.headers.get("width", 0)), len(body)))


@pytest.fixture(scope="module")
def server():
    application = Starlette(routes=[Route("/", echo_length, methods=["POST"])])
    config = uvicorn.Config(
        application, http=limits.LimitedConnection, log_config=None, lifespan="off", ws="none"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(config)
        server.address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_until(lambda: server.started)
        yield server
        server.should_exit = True
        thread.join()


@pytest.fixture
def send(server):
    with contextlib.ExitStack() as stack:

        def send(start):
            client = stack.enter_context(socket.create_connection(server.address, timeout=30))
            client.sendall(start)
            return client

        yield send
    wait_until(lambda: not server.server_state.connections, 30)


@pytest.fixture
def short_times(monkeypatch):
    for name in ("HEADER_SECONDS", "BODY_SECONDS", "IDLE_SECONDS", "LINGER_SECONDS"):
        monkeypatch.setattr(limits, name, 0.3)


def answer(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def test_every_kind_of_stalled_connection_is_closed(server, send, short_times):
    whole = POST + b"Content-Length: 0\r\n\r\n"
    silent = [send(b"") for _ in range(100)]
    in_headers = [send(POST) for _ in range(100)]
    in_body = send(POST + b"Content-Length: 9\r\n\r\n1")
    refused, answered = send(POST + b"Content-Length: 9999999\r\n\r\n"), send(whole)
    send(POST + b"Width: 30000000\r\n\r\n")  # and its answer is never read
    assert answer(refused)[0] == 413 and answer(answered) == (200, b"0")
    refused.sendall(b"1")
    answered.sendall(b"\r\n")  # any byte stops uvicorn's own clock
    assert {answer(client)[0] for client in [*in_headers, in_body]} == {408}
    assert {client.recv(1) for client in silent} == {b""}
    wait_until(lambda: not server.server_state.connections, 30)


def test_a_slow_answer_is_not_cut_off(send, short_times):
    assert answer(send(POST + b"Pause: 0.7\r\n\r\n")) == (200, b"0")


def test_headers_are_read_up_to_their_limit_in_each_request(send):
    def request(size):
        start = POST + b"Content-Length: 300000\r\nCookie: "
        return start.ljust(size - 4, b"a") + b"\r\n\r\n" + b" " * 300_000

    client = send(b"")
    for _ in range(3):
        client.sendall(request(2**16))
        assert answer(client) == (200, b"300000")
    client.sendall(request(2**16 + 1))
    status, body = answer(client)
    assert status == 431 and "65,536 bytes" in json.loads(body)["error"]
    assert answer(send(POST + b"Cookie: " + b"a" * 10**6))[0] == 431  # before its end has come


def test_trailers_have_the_same_limit(send):
    with pytest.raises(ConnectionError):
        answer(send(POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nCookie: " + b"a" * 200_000))


def test_a_connection_over_the_limit_gets_503(send, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    first, _, third = send(b""), send(b""), send(b"")
    assert answer(third)[0] == 503
    first.sendall(POST + b"\r\n")
    assert answer(first)[0] == 200


def test_the_longest_idle_connection_makes_room_at_the_limit(send, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    clients = []
    for _ in range(3):
        clients.append(send(POST + b"\r\n"))
        assert answer(clients[-1])[0] == 200
    assert clients[0].recv(1) == b""
    clients[1].sendall(POST + b"\r\n")
    assert answer(clients[1])[0] == 200
