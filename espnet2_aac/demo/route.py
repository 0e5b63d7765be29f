"""`POST /caption`: what the page does, for programs. The body is an audio file."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from espnet2_aac.demo.limits import USERS_AT_ONCE
from espnet2_aac.demo.listening import Upload, listen
from espnet2_aac.errors import AacError
from espnet2_aac.inference.captioner import Caption, Captioner

PATH = "/caption"

_MAX_RATED = 50


def build_route(captioner: Captioner, window_seconds: float, folder: Path) -> APIRouter:
    router, limiter = APIRouter(), anyio.CapacityLimiter(USERS_AT_ONCE)

    @router.post(PATH)
    async def caption(
        request: Request,
        window: float = window_seconds,
        format: Literal["json", "srt", "vtt"] = "json",
        rate: Annotated[tuple[str, ...], Query(max_length=_MAX_RATED)] = (),
    ) -> Response:
        if unknown := request.query_params.keys() - {"window", "format", "rate"}:
            raise AacError(f"there is no parameter {min(unknown)!r}; there are window, format and rate")
        if rate and format != "json":
            raise AacError("only the format json has ratings")
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise AacError("the body must be the audio file itself, not a form; with curl, use --data-binary @FILE")
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            async for chunk in request.stream():
                file.write(chunk)
            file.flush()
            upload = Upload(Path(file.name), "the audio", window)
            return await anyio.to_thread.run_sync(_answer, captioner, upload, format, list(rate), limiter=limiter)

    return router


def _answer(captioner: Captioner, upload: Upload, form: str, own: list[str]) -> Response:
    rated: list[list[Caption]] = []

    def watch(window: Any) -> None:
        rated.append(captioner.score(window, own) if own else [])

    heard = listen(captioner, upload, watch)
    if form != "json":
        return PlainTextResponse(heard.subtitles(form))
    windows = [
        asdict(part) | {"caption": part.caption, "rated": list(map(asdict, ratings))}
        for part, ratings in zip(heard.parts, rated, strict=True)
    ]
    return JSONResponse({"windows": windows, "warnings": heard.warnings})
