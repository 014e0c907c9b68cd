"""A real `zoo serve` process on loopback, and one in this process for tests that script the model."""

import base64
import contextlib
import io
import re
import socket
import subprocess
import sys
import threading

import openai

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
def process(folder, *flags):
    command = [sys.executable, "-m", "zoo", "serve", str(folder), "--port=0", "--device=cpu", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            url = next(
                (found[0] for line in child.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line))), None
            )
            assert url, "the server did not start"
            yield url, child
        finally:
            child.terminate()
        assert "Traceback" not in child.stderr.read()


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
