"""The page and the route as one web application."""

from pathlib import Path

import gradio as gr
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp

from espnet2_aac.demo.guard import Guard
from espnet2_aac.demo.limits import MAX_MEGABYTES
from espnet2_aac.demo.page import CSS, THEME, build_page
from espnet2_aac.demo.route import build_route
from espnet2_aac.errors import AacError
from espnet2_aac.inference.captioner import Captioner


def build_app(captioner: Captioner, model_name: str, window_seconds: float, folder: Path) -> ASGIApp:
    """`folder` is the one that GRADIO_TEMP_DIR named when Gradio was imported."""
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((AacError, RequestValidationError), _refuse))
    app.include_router(build_route(captioner, window_seconds, folder))
    # Mounted rather than launched, so there is no tunnel, no check for updates, and no request to itself by a proxy.
    gr.mount_gradio_app(
        app,
        build_page(captioner, model_name, window_seconds, folder),
        "/",
        theme=THEME,
        css=CSS,
        max_file_size=MAX_MEGABYTES * 10**6,
        footer_links=[],
        run_history=False,
        show_error=False,
        ssr_mode=False,
        mcp_server=False,
    )
    return Guard(app, folder)


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"error": "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors())}, 400)
    return JSONResponse({"error": str(error)}, 400)
