"""Lets images through as data URLs only. The engine would read any other URL as a path on this machine.

Nothing is decoded here: the engine does that, within its budget of pixels.
"""

import asyncio
import base64
from collections.abc import Collection
from functools import cached_property
from ssl import SSLContext

import httpx2

from lorakit.base.errors import RequestError, first_line
from lorakit.models.vision import sources
from lorakit.server import limits
from lorakit.server.http.exchange import Exchange
from lorakit.server.service.protocol import Json

_DEFAULT_PORTS = {"http": 80, "https": 443}
_NOT_A_URL = "An image must be a data URL, such as data:image/png;base64,... Paths are not read."


def images_in(messages: list[Json]) -> list[Json]:
    """The `{"url": ...}` of each image, as the messages hold it."""
    images = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            images += [part["image_url"] for part in content if part["type"] == "image_url"]
    return images


class ImageFetcher:
    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts

    async def inline(self, images: list[Json], exchange: Exchange) -> None:
        """Replaces each web address by a data URL. Nothing is fetched unless all of them are allowed."""
        if len(images) > sources.MAX_IMAGES:
            raise RequestError(f"The messages hold {len(images)} images, and the limit is {sources.MAX_IMAGES}.")
        remote = [image for image in images if not image["url"].startswith("data:")]
        urls = [self._allowed_url(image["url"]) for image in remote]
        fetched_bytes = 0
        for image, url in zip(remote, urls, strict=True):
            image["url"] = await self._fetch(url, exchange)
            fetched_bytes += len(image["url"])
            if fetched_bytes > limits.MOST_BODY_BYTES:
                raise RequestError(f"Together, the images are over the limit of {limits.MOST_BODY_BYTES // 2**20} MiB.")

    def _allowed_url(self, text: str) -> httpx2.URL:
        try:
            url = httpx2.URL(text)
            host = url.raw_host.decode()
        except (httpx2.InvalidURL, ValueError):
            raise RequestError(_NOT_A_URL) from None
        if url.scheme not in _DEFAULT_PORTS or not host:
            raise RequestError(_NOT_A_URL)
        if ":" in host:  # IPv6
            host = f"[{host}]"
        default_port = _DEFAULT_PORTS[url.scheme]
        with_port = f"{host}:{url.port or default_port}"
        has_default_port = url.port in (None, default_port)
        if with_port in self._hosts or (has_default_port and host in self._hosts):
            return url
        raise RequestError(
            f"Images are not fetched from {with_port[:300]}. "
            "Send a data URL, or start the server with --allow-image-host."
        )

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
    host = response.url.host
    if response.status_code != 200:
        about_redirects = " Redirects are not followed." if response.is_redirect else ""
        raise RequestError(f"{host} answered {response.status_code} for the image.{about_redirects}")
    too_large = f"The image from {host} is over the limit of {sources.MAX_FILE_BYTES // 2**20} MiB."
    if int(response.headers.get("content-length", 0)) > sources.MAX_FILE_BYTES:
        raise RequestError(too_large)
    content = bytearray()
    async for chunk in response.aiter_raw():  # not unpacked: a small compressed reply can unpack to any size
        if len(content) + len(chunk) > sources.MAX_FILE_BYTES:
            raise RequestError(too_large)
        exchange.take_memory(len(chunk))
        content += chunk
    return content
