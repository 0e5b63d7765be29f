"""Lays out the controls of the web page with Gradio, and connects them to the model."""

import math
import tempfile
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr

from espnet2_aac.audio.windows import Window
from espnet2_aac.data.audio_files import FORMAT_NAMES
from espnet2_aac.data.captions import MAX_CAPTION_CHARACTERS
from espnet2_aac.demo import uploads, views
from espnet2_aac.demo.uploads import Timeline, Upload, caption_upload, rate_caption
from espnet2_aac.errors import AacError
from espnet2_aac.inference.captioner import Captioner

CSS, _SCRIPT = (
    files("espnet2_aac.demo").joinpath(f"templates/page.{kind}").read_text("utf-8") for kind in ("css", "js")
)
# The fonts are the system's, so nothing is fetched for them.
THEME = gr.themes.Base(primary_hue="violet", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])

_WITH_THE_PLAYERS_TIME = (
    "(text, _, timeline) => [text, document.querySelector('#result audio')?.currentTime ?? 0, timeline]"
)


def build_page(captioner: Captioner, model_name: str, window_seconds: float, folder: Path) -> gr.Blocks:
    """Build the Gradio page that captions an upload or a recording. `server.build_app` documents the arguments."""
    with gr.Blocks(analytics_enabled=False, title="Audio captioning", delete_cache=(60, uploads.KEPT_SECONDS)) as page:
        chosen, timeline = gr.State(), gr.State()  # the last file or recording, and what came of it
        gr.HTML(views.render("header", model=model_name), js_on_load=None)
        with gr.Row():
            with gr.Column(scale=1, min_width=290):
                with gr.Tab("File"):
                    file = gr.File(show_label=False, height=150, elem_id="file")  # gr.Audio refuses MP4 and WebM
                with gr.Tab("Microphone"):
                    microphone = gr.Audio(
                        sources="microphone", type="filepath", show_label=False, editable=False, buttons=[]
                    )
                gr.HTML(views.render("limits", formats=FORMAT_NAMES, uploads=uploads), js_on_load=None)
                limit = math.floor(10 * captioner.max_seconds) / 10
                window = gr.Number(
                    min(window_seconds, limit),
                    label="Window in seconds",
                    info=f"Longer audio gets a caption a window. At most {limit:g}. Enter applies it.",
                    elem_id="window",
                )
            with gr.Column(scale=3, min_width=290):
                result = gr.HTML(views.render("empty"), elem_id="result", js_on_load=_SCRIPT, apply_default_css=False)
                with gr.Column(visible=False) as rating_box:
                    typed = gr.Textbox(
                        label="How does the model rate a caption of yours?",
                        placeholder="a dog barks twice",
                        max_length=MAX_CAPTION_CHARACTERS,
                        max_lines=1,
                        submit_btn="Rate",
                        elem_id="typed",
                    )
                    rating = gr.HTML(elem_id="rating", js_on_load=None, apply_default_css=False)
        position = gr.Number(0, visible=False)

        def show(path: str | None, seconds: float | None, progress: gr.Progress = gr.Progress()) -> tuple[Any, ...]:  # noqa: B008
            """Caption a file, and return the new value of each of `outputs`."""
            if path is None:
                return views.render("empty"), None, None, gr.Column(visible=False), ""

            def on_window(window: Window) -> None:
                """Add a captioned window to the player's audio and the spectrogram, and advance the progress bar."""
                preview.add(window)
                progress(window.end / window.total_seconds, "Listening")

            try:
                upload = Upload(Path(path), Path(path).name, seconds)
                with closing(views.Preview(Path(tempfile.mkdtemp(dir=folder), "mono.flac"))) as preview:
                    result.move_resource_to_block_cache(preview.path)  # so that it is deleted in time
                    found = caption_upload(captioner, upload, on_window)
            except AacError as error:
                return views.render("error", message=error), path, None, gr.Column(visible=False), ""
            html = views.render_result(found, f"gradio_api/file={quote(str(preview.path))}", preview.spectrogram())
            return html, path, found, gr.Column(visible=any(part.candidates for part in found.parts)), ""

        def rate(text: str, seconds: float, found: Timeline | None) -> str:
            """Score a typed caption at the player's time, and return the HTML of its rating."""
            try:
                if found is None:
                    raise AacError("Choose the audio first.")
                part = found.part_at(seconds)
                rated = rate_caption(captioner, found.upload, part, text)
            except AacError as error:
                return views.render("error", message=error)
            return views.render_rating(text, rated, part, is_whole=len(found.parts) == 1)

        outputs = [result, chosen, timeline, rating_box, rating]
        shared: dict[str, Any] = {"api_visibility": "private", "concurrency_id": "model"}
        showing: Any = shared | {"outputs": outputs, "show_progress_on": result, "trigger_mode": "always_last"}
        file.upload(show, [file, window], **showing).then(None, None, file, js="() => null")  # ready for the next
        microphone.change(show, [microphone, window], **showing)
        window.submit(show, [chosen, window], **showing)
        typed.submit(rate, [typed, position, timeline], rating, js=_WITH_THE_PLAYERS_TIME, **shared)
    return page.queue(api_open=False, default_concurrency_limit=uploads.USERS_AT_ONCE, max_size=50)
