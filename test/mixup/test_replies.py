import pytest

from espnet2_aac.errors import AacError
from espnet2_aac.mixup.prompt import Reply, fill_prompt, judge_reply

SOURCES = ("A dog barks loudly.", "Rain falls on a roof")
GOOD = "A dog barks while rain falls."


def judge(content):
    return judge_reply(Reply(content, "stop", None, "m", {}), SOURCES)


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        '\n\n"{}"',
        "“{}”",
        "'{}'",
        "**{}**",
        "Caption: {}",
        "**Mixed caption:** {}",
        'Combined audio caption:\n"{}"',
        "Sure! Here's a mix of the two captions:\n\n{}",
        "<think>\n1. dogs\n2. rain\n</think>\n\n{}",
        "First the dog.</think>{}",
        "{} (6 words)",
        "```text\n{}\n```",
        '"Mix: {}"',
    ],
)
def test_quotes_labels_and_thinking_are_cleaned_away(form):
    assert judge(form.format(GOOD)) == (GOOD, None)


@pytest.mark.parametrize(
    "caption",
    [
        "A dog's bark and the birds' songs mix with rain",
        "A dog barks 2 times. Rain falls.",
        "word " * 24 + "end",
        "Rain falls - softly - as a dog barks",
        "Rain falls in a steady mix: a dog barks",
        "A dog barks for 0.5 seconds as a film score plays",
        "Rain falls, with a dog following a car",
    ],
)
def test_an_ordinary_caption_is_left_alone(caption):
    assert judge(caption) == (caption, None)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("I’m sorry, but I can't help with that.", "refusal"),
        ("As an AI language model I have no ears", "refusal"),
        ("<think>The user wants a dog and", "cut off"),
        ("<think>done</think>\n", "empty"),
        ("1. A dog barks\n2. Rain falls", "list"),
        ("1. A dog barks. 2. Rain falls.", "list"),
        ("- a dog barks\n- rain falls", "list"),
        ("A dog barks loudly.\nRain falls on a roof", "list"),
        ("Caption 1: A dog barks and rain falls", "list"),
        ("word " * 26, "too long"),
        ('"a dog barks, loudly"', "copy of a source"),
        ("The two captions describe a dog and rain", "about the task"),
        ("Barking (0.9) is heard over rain (.4)", "scores"),
        ("Rain falls and, 80 % likely, a dog barks", "scores"),
        ("A dog barks in rain, with high confidence", "scores"),
        ("The sound is labelled as a dog in the rain", "about the task"),
        ("A dog barks in the rain, in under 25 words", "piece of the prompt"),
        ("Generate a mix of barking and rain", "piece of the prompt"),
    ],
)
def test_a_bad_reply_is_rejected_with_its_reason(content, reason):
    assert judge(content)[1] == reason


def test_words_of_the_users_prompt_are_rejected_unless_the_sources_have_them():
    reply = Reply("A man reads a label, as a radio host would say it", "stop", None, "m", {})
    prompt, sources = "Join these as a radio host would say it:", ("A man reads a label", "Rain")
    assert judge_reply(reply, sources)[1] is None
    assert judge_reply(reply, sources, prompt)[1] == "piece of the prompt"
    assert judge_reply(reply, (sources[0], "He talks as a radio host would say it"), prompt)[1] is None


def test_a_caption_goes_into_the_prompt_as_text():
    captions = ('a {caption2} {0} "b" \\1 %s', "{c")
    assert fill_prompt("Mix {this}:", captions) == 'Mix {this}:\n\na {caption2} {0} "b" \\1 %s\n{c'
    assert fill_prompt("{caption2} + {caption1}", captions) == '{c + a {caption2} {0} "b" \\1 %s'
    with pytest.raises(AacError, match="both"):
        fill_prompt("{caption1}", captions)
