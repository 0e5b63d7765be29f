"""The real SDK against a server on loopback."""

import json
import socket
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from espnet2_aac.data.datadir import Clip, read_captions, write_data_dir
from test.support import shell
from test.support.servers import completion, failure

KEY = "sk-secret-0123456789"


@pytest.fixture
def out(tmp_path):
    clips = [
        Clip(f"c{i}", Path(f"/{i}.wav"), f"{i}.wav", (f"sound {i} is near", f"sound {i} is far")) for i in range(10)
    ]
    write_data_dir(tmp_path / "data", clips)
    return tmp_path / "out.jsonl"


@pytest.fixture
def generate(cli, out):
    def run(count, *options, succeeds=True, fluency=False):
        words = out.parent / "data", out, "--model", "mixer", "--count", count, *options
        outcome = cli("generate-mixups", *words, *([] if fluency else ["--no-fluency"]), succeeds=succeeds)
        assert KEY not in outcome.out + outcome.err + "".join(path.read_text() for path in out.parent.glob("out*"))
        return outcome

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_reply_is_stored_and_a_higher_count_only_extends_the_set(chat, generate, out):
    assert "5 requests to mixer" in generate(5).err
    first = out.read_text()
    generate(5)
    assert "12 accepted, 0 rejected. Tokens used: 480 input, 144 output" in generate(12).out
    assert out.read_text().startswith(first) and len(lines(out)) == 12 == len(set(chat.prompts)) == len(chat.prompts)
    record = lines(out)[0]
    assert record["caption"] == " mixes with ".join(record["sources"])
    assert (record["model"], record["usage"]) == ("mixer-1", {"prompt_tokens": 40, "completion_tokens": 12})
    paper = "Generate a mix of the following two audio captions, and keep the generation under 25 words:\n\n"
    assert paper + "\n".join(record["sources"]) in chat.prompts
    assert chat.paths == {"/v1/chat/completions"}


def test_a_dry_run_shows_the_cost_and_sends_nothing(chat, generate, out):
    shown = generate(100, "--dry-run", "--prompt", "Blend {caption1} with {caption2}").out
    assert "100 requests" in shown and shown.count("Blend sound") == 3
    assert not chat.requests and not out.exists()


def test_more_than_the_possible_pairs_is_refused(chat, generate):
    assert "from 1 to 180 pairs" in generate(181, succeeds=False).err
    assert not chat.requests


def test_every_kind_of_bad_reply_is_replaced_and_counted(chat, generate, out, detector):
    def copy(request):
        return completion(request["messages"][0]["content"].split("\n")[-1])

    chat.script = [
        completion(None),
        (200, {"choices": []}),
        completion(None, refusal=f"no, {KEY}"),
        completion("a b c", "content_filter"),
        failure(400, code="content_filter"),
        completion("a dog barks and", "length"),
        completion("1. a b\n2. c d"),
        copy,
        completion("word " * 26),
        completion("a dog zzz barks"),
        completion('<think>hm</think> "Rain and wind mix"'),
    ]
    assert "3 accepted, 10 rejected; refusal: 3; empty: 2" in generate(3, fluency=True).out
    reasons = Counter(record["reason"] for record in lines(out.with_suffix(".rejected.jsonl")))
    assert reasons == {
        "empty": 2,
        "refusal": 3,
        "cut off": 1,
        "list": 1,
        "copy of a source": 1,
        "too long": 1,
        "disfluent": 1,
    }
    assert len(lines(out)) == 3 and "Rain and wind mix" in [record["caption"] for record in lines(out)]


def test_too_many_rejections_stop_the_run_until_a_setting_changes(chat, generate):
    chat.default = completion("I cannot do that")
    assert "more than the share of 0.5" in generate(100, succeeds=False).err
    assert 40 <= (paid := len(chat.requests)) <= 48
    assert f"refusal: {paid}" in generate(100, succeeds=False).err and len(chat.requests) == paid
    chat.default = chat.good
    assert "5 accepted" in generate(5, "--prompt", "Please mix:").out


def test_running_out_of_pairs_is_explained(chat, generate):
    chat.script = [completion("")]
    assert "all 180 possible pairs were tried" in generate(180, succeeds=False).err


def test_passing_faults_are_waited_out(chat, generate, out):
    def too_slow(request):
        time.sleep(1.5)
        return chat.good(request)

    chat.script = [
        failure(429, {"Retry-After": "1"}),
        failure(500),
        failure(503, code=503),
        failure(408),
        failure(409),
        too_slow,
    ]
    started = time.monotonic()
    generate(6, "--timeout", 1)
    assert (len(lines(out)), len(chat.requests), len(set(chat.prompts))) == (6, 12, 6)
    assert time.monotonic() - started > 1


def test_a_server_that_stays_down_ends_the_run_and_keeps_the_replies(chat, generate, out):
    chat.script, chat.default = [chat.good], failure(502)
    assert "status 502" in generate(3, "--patience", 1, succeeds=False).err
    chat.default = chat.good
    generate(3)
    assert len(lines(out)) == 3 == len(set(chat.prompts))


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (failure(401, message=f"Incorrect API key provided: {KEY}"), "check OPENAI_API_KEY"),
        (failure(404, code="model_not_found"), "'mixer' is unknown"),
        (failure(429, type="insufficient_quota"), "no credit left"),
        (failure(429, code="insufficient_quota"), "no credit left"),
        (failure(429, code="credit_balance_exhausted"), "no credit left"),
        (failure(429, code="organization_usage_limit_exceeded"), "spending limit"),
        (failure(429, type="project_spend_limit_exceeded"), "spending limit"),
        (failure(400, code="billing_hard_limit_reached"), "spending limit"),
        (failure(400, param="temperature", message=f"Unsupported value for {KEY}"), "--temperature"),
        ((200, b"<html>Welcome</html>"), "end in /v1"),
    ],
)
def test_a_lasting_fault_stops_the_run_without_retries(chat, generate, answer, advice):
    chat.default = answer
    assert advice in generate(100, "--concurrency", 4, "--patience", 2, succeeds=False).err
    assert len(chat.requests) <= 4


def test_an_address_where_nothing_answers_is_named(generate, monkeypatch):
    monkeypatch.setattr("espnet2_aac.mixup.chat._FIRST_CONTACT_SECONDS", 0.1)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}/v1")
        assert "no server answers" in generate(1, succeeds=False).err


def test_a_reasoning_model_gets_the_parameters_that_it_takes(chat, generate, out):
    refusal = failure(400, code="unsupported_parameter", param="max_tokens")
    chat.default = lambda request: refusal if request.keys() & {"max_tokens", "temperature"} else chat.good(request)
    generate(4, "--concurrency", 1)
    assert len(lines(out)) == 4 and ["max_completion_tokens" in r for r in chat.requests] == [False] + [True] * 4


def test_requests_are_concurrent(chat, generate, out):
    together = threading.Barrier(32, timeout=30)
    chat.default = lambda request: (together.wait(), chat.good(request))[1]
    generate(32, "--concurrency", 32)
    assert len(chat.requests) == len(lines(out)) == 32


@pytest.mark.slow
def test_a_killed_run_repeats_only_the_requests_in_flight(chat, generate, out):
    killed = threading.Event()
    chat.script, chat.default = [chat.good] * 20, lambda request: (killed.wait(60), chat.good(request))[1]
    words = [out.parent / "data", out, "--model", "mixer", "--count", "50", "--no-fluency", "--concurrency", "4"]
    with subprocess.Popen(["espnet2-aac", "generate-mixups", *words], env=shell.environment()) as process:
        while len(chat.requests) < 24 and process.poll() is None:
            time.sleep(0.05)
        assert "another run is writing" in generate(50, succeeds=False).err
        process.kill()
    killed.set()
    *whole, last = out.read_text().splitlines(keepends=True)
    out.write_text("".join(whole) + last[:30])  # as if the kill had come during a write

    generate(50)
    assert len({record["id"] for record in lines(out)}) == len(lines(out)) == 50
    assert {prompt for prompt, times in Counter(chat.prompts).items() if times > 1} == set(chat.prompts[20:24])


@pytest.mark.parametrize("suffix", [".jsonl", ".arrived.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        "my notes",
        '{"my": "settings"}',
        '{"version": 1, "id": "a"}',
        '{"version": 1, "id": "a", "clips": ["c1", "c2"]}\n',
    ],
)
def test_another_file_is_never_cut_or_extended(chat, generate, out, text, suffix):
    (other := out.with_suffix(suffix)).write_text(text)
    assert "not a file of mix-ups" in generate(1, succeeds=False).err
    assert other.read_text() == text


def test_a_last_reply_whose_line_end_an_editor_removed_is_kept(chat, generate, out):
    generate(2)
    out.write_text(first := out.read_text().rstrip())
    generate(3)
    assert out.read_text().startswith(first) and len(lines(out)) == len(chat.requests) == 3


def test_the_recipe_asks_only_if_the_llm_source_is_chosen(chat, work):
    assert work.run(last="embed_mixup_captions", mixup_count="13") and not chat.requests
    work.run(last="pretrain", tag="llm", mixup_source="llm", mixup_args="--model mixer", mixup_fluency="false")
    assert len(chat.requests) == len(read_captions(work.root / "data/mixup_llm")) == 12
    assert "written by mixer-1" in (work.root / "exp/llm/pretrain/model.json").read_text()
    other = "--model mixer --prompt '{caption1} is #1:\n{caption2}'"
    assert work.run(last="mixups", tag="b", mixup_source="llm", mixup_args=other, mixup_fluency="false")[-1] == "mixups"
    assert len(chat.requests) == 24 and " is #1:\n" in chat.prompts[-1]
    assert not [path for path in work.root.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_half_a_line_that_a_kill_left_is_dropped_and_its_reply_is_not_counted(chat, generate, out):
    generate(2)
    out.write_text(out.read_text()[:-30])
    generate(2)
    assert (len(lines(out)), len(chat.requests)) == (2, 3)
