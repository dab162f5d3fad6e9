"""What TRL's asynchronous trainers ask of a vLLM server, beside completions and the routes that load adapters."""

from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, Request

from lorakit.base.errors import RequestError
from lorakit.lora.config import MAX_RANK
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.admin import AdminRoute
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.service.protocol import Json, Service

# vLLM has a fixed number of slots for adapters, and TRL checks that there are enough. Ours are bounded by memory alone.
_ANY_NUMBER = 2**31 - 1


def _information_routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter()

    @router.get("/server_info")
    async def server_info() -> Json:
        description = await service.describe()
        model = {
            "dtype": f"torch.{description.dtype}",
            "max_model_len": description.max_model_len,
            "logprobs_mode": options.logprobs_mode,
        }
        config = {
            "model_config": model,
            "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": _ANY_NUMBER},
            # With more, TRL would fear that a load reaches only one of them. Here it reaches every replica.
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": None,
        }
        return {"vllm_config": config}

    @router.get("/version")
    async def server_version() -> dict[str, str]:
        return {"version": version("lorakit")}

    @router.get("/is_paused")
    async def is_paused(http: Request) -> dict[str, bool]:
        return {"is_paused": not Exchange.of(http).shared.resumed.is_set()}

    return router


def _pause_routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=AdminRoute)

    @router.post("/pause")
    async def pause(http: Request, mode: Literal["keep", "wait", "abort"] = "keep") -> dict[str, str]:
        """New requests wait until /resume. Running ones go on, since they hold the weights that they began with."""
        if mode != "keep":
            raise RequestError(
                f"mode={mode} is not supported. Use keep, which lets running answers finish.", field="mode"
            )
        Exchange.of(http).shared.resumed.clear()
        return {"status": "paused"}

    @router.post("/resume")
    async def resume(http: Request) -> dict[str, str]:
        Exchange.of(http).shared.resumed.set()
        return {"status": "resumed"}

    return router


SERVER_INFO = HttpProtocol(_information_routes, error_reply)
PAUSE = HttpProtocol(_pause_routes, error_reply)
