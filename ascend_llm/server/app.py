"""The routes, and the key that guards them."""

import hmac
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ascend_llm.server.admission import Admission
from ascend_llm.server.async_engine import AsyncEngine, EngineStoppedError
from ascend_llm.server.encoding import json_response
from ascend_llm.server.endpoint import check_model
from ascend_llm.server.errors import ApiError
from ascend_llm.server.generation import GenerationRoute
from ascend_llm.server.metrics import Metrics
from ascend_llm.server.routes import ENDPOINTS
from ascend_llm.server.settings import Settings
from ascend_llm.server.sharing import SharedCpu

ROUTES = f"POST {', '.join(ENDPOINTS)}, and GET /v1/models, /health and /metrics"


def create_app(engine: AsyncEngine, settings: Settings) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    places = engine.engine.config.max_num_seqs + settings.max_queue
    admission = Admission(places, max(settings.max_queue_bytes, settings.max_body_bytes))
    metrics, cpu = Metrics(engine, admission), SharedCpu()
    for path, kind in ENDPOINTS.items():
        route = GenerationRoute(kind(engine.llm, settings), engine, admission, cpu, metrics, settings)
        app.router.add_route(path, route, ["POST"])  # type: ignore[arg-type]
    card = {
        "id": settings.served_model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ascend-llm",
        "max_model_len": engine.llm.max_model_len,
        "quantized": engine.engine.executor.traits.is_quantized,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, settings)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        try:
            await engine.probe()
        except EngineStoppedError:  # this route needs no key, so it does not tell the cause
            raise ApiError(503, "The engine has stopped. The log says why.", code="engine_stopped") from None
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no {request.method} {request.scope['path']:.100}. This server has {ROUTES}."
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    guarded = app if settings.api_key is None else _behind_key(app, settings.api_key)
    if not settings.allowed_origins:
        return guarded
    # Outside the guard, because a browser's preflight request has no key.
    return CORSMiddleware(
        guarded, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
    )


def _behind_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if (matches and scheme.lower() == "bearer") or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            await ApiError(401, message, code="invalid_api_key").response()(scope, receive, send)

    return guarded
