"""What a client may ask for. Each check comes before the work that it guards against."""

import hmac
import ipaddress
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastapi import Request

from zoo.choices import MAX_FRAMES, MAX_REQUEST_PIXELS, MAX_REQUEST_TOKENS, SEND_SECONDS, SHUTDOWN_SECONDS
from zoo.inputs.parts import MediaPart
from zoo.inputs.pictures import MediaLimits
from zoo.inputs.sources import resolve
from zoo.server.errors import ApiError
from zoo.sizes import format_size

MAX_MEDIA = 32  # images and videos in a request
_MOST_CHARACTERS_TO_TOKENIZE = 4_000_000  # The tokenizer takes about 400 bytes for each.
_MEDIA_LIMITS = MediaLimits(MAX_REQUEST_PIXELS, frames=MAX_FRAMES)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_local_page(origin: str) -> bool:
    try:
        return is_loopback(urllib.parse.urlsplit(origin).hostname or "")
    except ValueError:
        return False


@dataclass(frozen=True)
class Policy:
    api_key: str | None = None
    local_only: bool = True  # whether it listens only on loopback
    max_body: int = 32 * 10**6
    allowed_origins: Sequence[str] = ()  # of pages that may use it from a browser
    media: MediaLimits = _MEDIA_LIMITS
    max_request_tokens: int | None = MAX_REQUEST_TOKENS  # generated, over all choices
    max_queue: int = 64
    allow_urls: bool = False
    allow_files: Sequence[Path] = ()
    send_timeout: float = SEND_SECONDS
    shutdown_timeout: float = SHUTDOWN_SECONDS

    def admit(self, request: Request) -> None:
        if self.api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            keys = (
                key if scheme.lower() == "bearer" else "",
                request.headers.get("x-api-key", ""),
            )  # OpenAI's, Anthropic's
            if not any(hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode()) for key in keys):
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        elif self.local_only and (origin := request.headers.get("origin")) and not self._allows_page(origin):
            raise ApiError(403, "pages of other sites cannot use a server that has no API key; see --allowed-origins")

    def _allows_page(self, origin: str) -> bool:
        return _is_local_page(origin) or not {origin, "*"}.isdisjoint(self.allowed_origins)

    def check_text_to_tokenize(self, text: str) -> None:
        if len(text) > _MOST_CHARACTERS_TO_TOKENIZE:
            raise ApiError(400, f"the server counts the tokens of up to {_MOST_CHARACTERS_TO_TOKENIZE:,} characters")

    async def body(self, request: Request) -> bytes:
        too_large = ApiError(413, f"the body is over {format_size(self.max_body)} (--max-body)", "body_too_large")
        if int(request.headers.get("content-length", 0)) > self.max_body:
            raise too_large
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self.max_body:
                raise too_large
        return bytes(body)

    def check_media(self, parts: Sequence[MediaPart]) -> None:
        if len(parts) > MAX_MEDIA:
            raise ApiError(400, f"a request may have {MAX_MEDIA} images and videos, and this has {len(parts)}")
        for part in parts:
            if not isinstance(part.source, (str, list)):
                raise ApiError(400, f"the {part.noun} must be given as a URL")
            for source in part.source if isinstance(part.source, list) else [part.source]:
                if not isinstance(source, str) or not self._allows(source):
                    raise ApiError(
                        400,
                        f"this server does not read the {part.noun} from there; send a data URL, "
                        "or start the server with --allow-urls or --allow-files",
                        "media_not_allowed",
                    )

    def _allows(self, source: str) -> bool:
        scheme = source[:6].lower().partition(":")[0] if ":" in source[:6] else ""
        if scheme in ("data", "http", "https"):
            return scheme == "data" or self.allow_urls
        try:
            path = resolve(source)
            if not isinstance(path, Path):
                return False
            return any(map(path.resolve().is_relative_to, self.allow_files)) and path.is_file()
        except (OSError, ValueError, RuntimeError):
            return False
