"""A real `zoo serve` process on loopback, and one in this process for tests that script the model."""

import base64
import contextlib
import io
import json
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.parse

import httpx
import openai

from tests.distributed.processes import torchrun
from zoo.inputs.pictures import MediaLimits
from zoo.loading.named_adapters import add_named_adapters
from zoo.server.policy import Policy
from zoo.server.process import Server
from zoo.server.served import Served
from zoo.server.service import Service


def client(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(*parts):
    def wrap(part):
        return {"type": "text", "text": part} if isinstance(part, str) else part

    return [{"role": "user", "content": list(map(wrap, parts))}]


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@contextlib.contextmanager
def process(folder, *flags, ranks=1):
    command = ["-m", "zoo", "serve", str(folder), "--port=0", "--device=cpu", *flags]
    if ranks > 1:
        child = torchrun(ranks, *command)
    else:
        child = subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True)
    with child:
        try:
            url = next(
                (found[0] for line in child.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line))), None
            )
            assert url, "the server did not start"
            yield url, child
        finally:
            child.terminate()
        # torchrun prints a traceback of its own when it is told to stop.
        assert not re.search("Traceback" if ranks == 1 else r'File ".*/zoo/\w+/\w+\.py', child.stderr.read())


@contextlib.contextmanager
def thread(model, adapters=None, max_request_pixels=None, **policy):
    if max_request_pixels:
        policy["media"] = MediaLimits(max_request_pixels)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(Service(Served(model, "tiny", Policy(**policy), {}, add_named_adapters(model, adapters or {}))))
        (running := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            running.join()


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def unread_request(url, body, route="chat/completions"):
    """A connection that has sent a request and reads nothing. Leaving the block closes it."""
    content = json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.connect(("127.0.0.1", urllib.parse.urlsplit(url).port))
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        yield connection


def root_of(url):
    return url.removesuffix("/v1")


def open_requests(url):
    return httpx.get(f"{root_of(url)}/health").json()["requests"]
