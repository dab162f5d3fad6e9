"""The FastAPI application over one engine."""

from importlib.metadata import version

from fastapi import FastAPI

from lorakit.engine.engine import Engine
from lorakit.server.failures import install_handlers
from lorakit.server.openai import openai_routes


def create_app(engine: Engine) -> FastAPI:
    # The documentation pages are off because they load their scripts from another host.
    app = FastAPI(title="lorakit", version=version("lorakit"), docs_url=None, redoc_url=None)
    install_handlers(app)
    app.include_router(openai_routes(engine))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "model": engine.model}  # a closed engine raises, which gives 503

    return app
