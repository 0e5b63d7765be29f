"""`espnet2-aac demo`, used over HTTP and in a browser."""

import base64
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import requests
import soundfile
import uvicorn
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import WebDriverWait

from espnet2_aac import AacError, Captioner
from espnet2_aac.bin import demo
from espnet2_aac.demo import views
from espnet2_aac.demo.uploads import Upload, caption_upload, rate_caption
from test.support import shell
from test.support.browser import chromium
from test.support.media import encode, sweep, write_video
from test.support.servers import serve
from test.support.subtitles import read_subtitles
from test.support.tiny import ROOT, noise, write_noise

MODEL = ROOT / "test/samples/v1/exp/tiny/model.zip"
MARKUP = "a <img src=x onerror=\"document.title='run'\"> **tone** ${7*7} {{value}}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The command in a thread. Its environment tells Gradio to serve a folder, which it must not."""
    folder, started = tmp_path_factory.mktemp("demo"), Future()

    def run(self, sockets, real=uvicorn.Server.run):
        started.set_result((self, sockets[0].getsockname()[1]))
        real(self, sockets)

    with mock.patch.dict(os.environ, GRADIO_ALLOWED_PATHS=str(folder)), ThreadPoolExecutor(1) as pool:
        with mock.patch.object(uvicorn.Server, "run", run), mock.patch.object(tempfile, "tempdir", str(folder)):
            # Only the main thread can set the signal handlers that the decorator of `main` adds.
            running = pool.submit(demo.main.__wrapped__, ["--model", str(MODEL), "--allow-import", "--port", "0"])
            web_server, port = next(as_completed([started, running])).result()
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, folder=folder)
        web_server.should_exit = True
    running.result()
    assert not list(folder.glob("espnet2-aac-*")), "the uploads outlived it"


@pytest.fixture
def process(tmp_path_factory):
    """The command as a user starts it. SIGTERM must end it cleanly."""
    folder = tmp_path_factory.mktemp("demo")
    (temporary := folder / "tmp").mkdir()
    command = [sys.executable, "-m", "espnet2_aac.bin.main", "demo", "--model", MODEL, "--allow-import", "--port", "0"]
    environment = shell.environment(TMPDIR=temporary, OMP_NUM_THREADS=1)
    with (
        (log := folder / "log").open("w") as errors,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=errors) as child,
    ):
        try:
            found = re.search(r"http://127\.0\.0\.1:\d+", child.stdout.readline().decode())
            assert found, log.read_text()
            yield SimpleNamespace(url=found[0])
        finally:
            child.send_signal(signal.SIGTERM)
    assert "Traceback" not in log.read_text(), log.read_text()
    assert not list(temporary.glob("espnet2-aac-*")), "the uploads outlived it"


@pytest.fixture(scope="module")
def captioner():
    return Captioner.from_pretrained(MODEL, allow_import=True)


def post(server, path, **parameters):
    return requests.post(f"{server.url}/caption", path.read_bytes(), params=parameters)


def write_opposite_phase(path):
    soundfile.write(path, np.stack([noise(1), -noise(1)], axis=1), 16000)
    return path


def test_the_documented_request_gives_what_python_does(server, captioner, tmp_path):
    path = write_noise(tmp_path / "rain.wav")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/demo.md").read_text(), re.DOTALL)[1]
    exec(example.replace("7860", str(server.port)).replace("rain.wav", str(path)), names := {})
    [window] = names["reply"]["windows"]
    expected = {"candidates": captioner(path), "rated": captioner.score(path, ["rain falls", "a dog barks"])}
    for key, captions in expected.items():
        assert [(c["text"], c["score"]) for c in window[key]] == [(c.text, pytest.approx(c.score)) for c in captions]
    assert window["caption"] == expected["candidates"][0].text


def test_subtitles_over_http_have_no_cue_for_silence(server, tmp_path):
    soundfile.write(path := tmp_path / "a.flac", np.concatenate([0 * noise(1), noise(1)]), 16000)
    silent, sounding = post(server, path, window=1).json()["windows"]
    (tmp_path / "a.vtt").write_text(post(server, path, window=1, format="vtt").text)
    assert silent["caption"] is None and read_subtitles(tmp_path / "a.vtt") == [(1, 2, sounding["caption"])]


def test_the_route_gives_the_times_of_the_chosen_track(server, tmp_path):
    path = write_video(tmp_path / "a.mkv", {0: noise(1)}, {6: noise(1)}, codec="pcm_s16le")
    assert [(w["start"], w["end"]) for w in post(server, path, track=1).json()["windows"]] == [(6, 7)]


def test_the_page_plays_and_lists_late_sound_at_its_time(captioner, tmp_path):
    upload = Upload(write_video(tmp_path / "a.mkv", {6: noise(1)}, codec="pcm_s16le"), "late.mkv", None)
    with closing(views.Preview(tmp_path / "mono.flac")) as preview:
        timeline = caption_upload(captioner, upload, preview.add)
    played = soundfile.read(preview.path)[0]
    assert not played[:96000].any() and played[96000:] == pytest.approx(noise(1), abs=1e-4)
    html = views.render_result(timeline, "mono.flac", preview.spectrogram())
    assert re.findall(r"<time>(.*?)</time>\s*<span[^>]*>(.*?)<", html) == [
        ("0:00–0:06", "silence"),
        ("0:06–0:07", (best := captioner(upload.path)[0]).text),
    ]
    rated = rate_caption(captioner, upload, part := timeline.part_at(6.5), MARKUP)
    assert rated[1].text == best.text and "<img" not in views.render_rating(MARKUP, rated, part, is_whole=False)
    with pytest.raises(AacError, match="late.mkv: has no sound where the player stands"):
        rate_caption(captioner, upload, timeline.part_at(1), "rain")


def test_callers_at_once_get_only_their_own_warnings(server, tmp_path):
    paths = [write_opposite_phase(tmp_path / "a.wav"), write_noise(tmp_path / "b.wav", 3)] * 3
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda path: post(server, path).json(), paths))
    warning = "the audio: its channels are in opposite phase and would cancel, so only channel 0 is used."
    assert [reply["warnings"] for reply in replies] == [[warning], []] * 3


@pytest.mark.parametrize(
    ("make", "parameters", "message"),
    [
        (Path.touch, {}, "the audio: the file is empty"),
        (lambda path: path.write_text("hello"), {}, "the audio: damaged, or not WAV"),
        (lambda path: soundfile.write(path, np.zeros(3_700_000), 1000), {}, "over the limit of 60 minutes"),
        (lambda path: soundfile.write(path, np.zeros(800_000), 1000), {"window": 1}, "over 720 windows of 1 s"),
        (write_noise, {"window": 1e4}, "over this model's limit"),
        (write_noise, {"window": "long"}, "window: Input should be a valid number"),
        (write_noise, {"widow": 1}, "no parameter 'widow'"),
        (write_noise, {"rate": "rain", "format": "srt"}, "only the format json"),
    ],
)
def test_a_bad_request_gets_its_cause(server, tmp_path, make, parameters, message):
    make(path := tmp_path / "a.flac")
    reply = post(server, path, **parameters)
    assert reply.status_code == 400 and message in reply.json()["error"]


@pytest.mark.parametrize("path", ["/caption", "/gradio_api/upload", "/gradio_api/queue/join"])
def test_too_large_a_request_is_refused_before_it_is_sent(server, path):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", path, headers={"Content-Length": "201000000"})
    reply = connection.getresponse()
    assert reply.status == 413 and b"over the limit of" in reply.read()


def test_it_serves_and_reads_uploads_alone(server, tmp_path):
    audio, fetched = write_noise(server.folder / "private.wav"), []
    [upload] = requests.post(f"{server.url}/gradio_api/upload", files={"files": audio.read_bytes()}).json()
    assert requests.get(f"{server.url}/gradio_api/file={upload}").content == audio.read_bytes()
    with serve(lambda handler, _: fetched.append(handler.path)) as other:
        for name in str(audio), audio.name, f"{Path(upload).parent}/../../../private.wav", f"{other}/a.wav":
            served = requests.get(f"{server.url}/gradio_api/file={name.replace('..', '%2E%2E')}")
            data = [{"path": name, "meta": {"_type": "gradio.FileData"}}, 1]
            read = requests.post(f"{server.url}/gradio_api/queue/join", json={"data": data, "fn_index": 0})
            assert [served.json(), read.json()] == [{"error": f"only uploads are {v}"} for v in ("served", "read")]
        assert requests.get(f"{server.url}/gradio_api/proxy={other}").status_code == 404
    assert not fetched and requests.get(f"{server.url}/config").json()["analytics_enabled"] is False


def test_a_taken_port_and_a_missing_extra_are_named_at_once(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("demo", "--model", "never loaded", "--port", taken.getsockname()[1], succeeds=False)
    assert "Choose another --port" in outcome.err
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "pip install '.[demo]'" in cli("demo", "--model", "never loaded", succeeds=False).err


@pytest.mark.slow
def test_the_command_prints_its_address_and_deletes_uploads_when_it_is_stopped(process):
    [upload] = requests.post(f"{process.url}/gradio_api/upload", files={"files": b"sound"}).json()
    assert Path(upload).read_bytes() == b"sound" and "/tmp/espnet2-aac-" in upload


class Visitor:
    """A tab, which to Gradio is a user of its own."""

    def __init__(self, browser, url):
        browser.switch_to.new_window("tab")
        browser.get(url)
        self._browser, self._tab = browser, browser.current_window_handle

    def find(self, selector, text=""):
        """Waits until it is shown."""
        self._browser.switch_to.window(self._tab)

        def shown(browser):
            found = browser.find_elements("css selector", selector)
            return next((e for e in found if (e.is_displayed() or "[type=file]" in selector) and text in e.text), None)

        wait = WebDriverWait(self._browser, 120, 0.1, [StaleElementReferenceException])
        return wait.until(shown, f"no {selector} with {text!r}")

    def drop(self, path):
        self.find("#file input[type=file]").send_keys(str(path))

    def type(self, selector, text):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, text, Keys.ENTER)

    def player(self, name):
        return self.find("#result audio").get_property(name)


@pytest.mark.slow
def test_the_page_in_a_browser(process, captioner, tmp_path):
    clip, long = write_noise(tmp_path / "clip.aiff"), encode(tmp_path / "long.m4a", [sweep(8), 0 * sweep(9), sweep(7)])
    (broken := tmp_path / "broken.wav").write_bytes(write_noise(tmp_path / "whole.wav").read_bytes()[:9000])
    with chromium(tmp_path / "profile", "use-fake-device-for-media-stream", "use-fake-ui-for-media-stream") as browser:
        first, second = Visitor(browser, process.url), Visitor(browser, process.url)
        second.type("#window input", "3")
        second.drop(long)
        first.drop(clip)

        candidates = captioner(clip)
        assert first.find("#result h2").text == candidates[0].text
        scores = [cell.get_property("textContent") for cell in browser.find_elements("css selector", "#result td b")]
        assert scores == [f"{candidate.score:.3f}" for candidate in candidates]
        assert first.find("#result img").get_property("naturalWidth") == 1200
        shell.wait_until(lambda: first.player("duration") == 1, 30)

        second.find("#result", "long.m4a · 0:24")
        second.find(".timeline button", "silence").click()
        assert second.find("#result h2").text == "Silence" and 8 < second.player("currentTime") < 12
        for suffix in "srt", "vtt":
            offered = second.find(f"a[download='long.{suffix}']").get_property("href").partition(",")[2]
            assert base64.b64decode(offered).decode() == post(process, long, window=3, format=suffix).text != ""
        second.type("#typed input", "a tone")
        second.find("#rating", "This is silence")

        first.type("#typed input", MARKUP)  # her own clip is rated, although the other came later
        [rated] = captioner.score(clip, [MARKUP])
        assert first.find("#rating td.text").text == MARKUP and first.find("#rating td b").text == f"{rated.score:.3f}"
        assert not browser.find_elements("css selector", "#rating img") and browser.title == "Audio captioning"

        first.drop(broken)
        assert first.find("#result [role=alert]").text == "broken.wav: the file is cut off; copy or download it again"
        first.drop(write_opposite_phase(tmp_path / "stereo.wav"))
        first.find("#result .warning", "stereo.wav: its channels are in opposite phase")

        first.find("[role=tab]", "Microphone").click()
        first.find("button.record-button").click()
        first.find(".timestamps", "0:01")
        first.find("button.stop-button").click()
        first.find("#result", "audio.wav")

        second.find("#result")
        browser.set_window_size(390, 844)
        shell.wait_until(lambda: browser.execute_script("return document.body.scrollWidth <= innerWidth"), 10)
        events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert f"{process.url}/" in urls
    assert not [url for url in urls if url.startswith(("http", "ws")) and not url.startswith(f"{process.url}/")]
