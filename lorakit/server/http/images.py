"""Lets images through as data URLs only. The engine would read any other URL as a path on this machine."""

import asyncio
import base64
from collections.abc import Collection
from functools import cached_property
from ssl import SSLContext

import httpx2

from lorakit.base.errors import RequestError, first_line
from lorakit.models.vision import sources
from lorakit.server.http import limits
from lorakit.server.http.exchange import Exchange
from lorakit.server.service.protocol import Json

_DEFAULT_PORTS = {"http": 80, "https": 443}


class ImageFetcher:
    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts

    async def inline(self, messages: list[Json], copies: int, exchange: Exchange) -> None:
        """Replaces the URLs in `messages`. Nothing is fetched unless all of them are allowed."""
        parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
        images = [part["image_url"] for part in parts if part["type"] == "image_url"]
        if len(images) > sources.MAX_IMAGES:
            raise RequestError(f"The messages hold {len(images)} images, and the limit is {sources.MAX_IMAGES}.")
        if len(images) * copies > limits.MOST_IMAGE_COPIES:
            raise RequestError(f"n times the number of images may be at most {limits.MOST_IMAGE_COPIES}. Lower n.")
        remote = [(image, self._allowed(image["url"])) for image in images if not image["url"].startswith("data:")]
        room = limits.MOST_BODY_BYTES
        for image, url in remote:
            image["url"] = await self._fetch(url, exchange)
            if (room := room - len(image["url"])) < 0:
                raise RequestError(f"Together, the images are over the limit of {limits.MOST_BODY_BYTES // 2**20} MiB.")

    def _allowed(self, text: str) -> httpx2.URL:
        try:
            url = httpx2.URL(text)
            host = url.raw_host.decode()
        except (httpx2.InvalidURL, ValueError):
            url, host = httpx2.URL(), ""
        if url.scheme not in _DEFAULT_PORTS or not host:
            raise RequestError("An image must be a data URL, such as data:image/png;base64,... Paths are not read.")
        host, default_port = f"[{host}]" if ":" in host else host, _DEFAULT_PORTS[url.scheme]
        with_port = f"{host}:{url.port or default_port}"
        if with_port not in self._hosts and not (url.port in (None, default_port) and host in self._hosts):
            raise RequestError(
                f"Images are not fetched from {with_port[:300]}. Send a data URL, or start the server with "
                "--allow-image-host."
            )
        return url

    async def _fetch(self, url: httpx2.URL, exchange: Exchange) -> str:
        try:
            async with (
                asyncio.timeout(limits.FETCH_SECONDS),
                # Without the environment's proxies and .netrc, and with no cookie left by another request.
                httpx2.AsyncClient(verify=self._certificates, trust_env=False, timeout=None) as client,
                client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
            ):
                content = await _read(response, exchange)
        except TimeoutError:
            raise RequestError(f"The image from {url.host} took over {limits.FETCH_SECONDS:g} seconds.") from None
        except httpx2.HTTPError as error:
            raise RequestError(f"The image from {url.host} could not be fetched: {first_line(error)}.") from None
        # The engine tells the format from the bytes.
        return f"data:image/*;base64,{base64.b64encode(content).decode()}"

    @cached_property
    def _certificates(self) -> SSLContext:
        return httpx2.create_ssl_context()


async def _read(response: httpx2.Response, exchange: Exchange) -> bytearray:
    host, content = response.url.host, bytearray()
    if response.status_code != 200:
        redirect = " Redirects are not followed." if response.is_redirect else ""
        raise RequestError(f"{host} answered {response.status_code} for the image.{redirect}")
    too_large = RequestError(f"The image from {host} is over the limit of {sources.MAX_FILE_BYTES // 2**20} MiB.")
    if int(response.headers.get("content-length", 0)) > sources.MAX_FILE_BYTES:
        raise too_large
    async for chunk in response.aiter_raw():  # not decoded: a small compressed reply can unpack to any size
        if len(content) + len(chunk) > sources.MAX_FILE_BYTES:
            raise too_large
        exchange.take_memory(len(chunk))
        content += chunk
    return content
