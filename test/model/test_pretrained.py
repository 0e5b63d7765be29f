"""Decoders that start from another model's weights, on small random ones."""

import hashlib
import json
import shutil
import zipfile

import pytest
import torch
import transformers

from espnet2_aac import AacError, Captioner, Vocabulary
from espnet2_aac.data.datadir import read_mapping
from espnet2_aac.migrations import read_ranked
from espnet2_aac.model.bart import Bart
from espnet2_aac.model.caption_model import build_decoder
from espnet2_aac.model.contracts import first_flaw
from espnet2_aac.model.decoder import Encoded
from espnet2_aac.model_io.load import load_model
from espnet2_aac.pretrained.weights import state_from_bytes
from test.pretrained.test_hub import hub, models  # noqa: F401
from test.support import tiny

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=16, num_key_value_heads=1),
    "gpt2": lambda: transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2),
    "bloom": lambda: transformers.BloomConfig(hidden_size=16, n_layer=2, n_head=2),
}
VOCABULARY = Vocabulary(60, 2, 2)
LORA = {"prompt": "a low hum", "stack": 2, "projector_size": 8}


def write_model(folder, kind="llama", **changes):
    """Its tokenizer has no token for padding, and its embedding has rows to spare."""
    tiny.write_tokenizer(folder)
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    (config := CONFIGS[kind]()).update({"vocab_size": 100, "initializer_range": 0.3, "bos_token_id": 0} | changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def memory(device="cpu"):
    torch.manual_seed(1)
    return Encoded(torch.randn(3, 9, 16).to(device), torch.tensor([9, 3, 6]).to(device), None)


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_the_stepper_equals_teacher_forcing_with_a_lora(kind, device, tmp_path, caplog):
    conf = LORA | {"pretrained": write_model(tmp_path, kind), "lora_conf": {"init_lora_weights": False}}
    decoder = build_decoder("language_model", conf, 16, VOCABULARY).to(device).eval()
    assert first_flaw(decoder, memory(device)) is None
    assert ("decodes slowly" in caplog.text) == (kind == "bloom")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("copies", [1, 40])  # in one row, and in several
def test_teacher_forcing_runs_no_padding_and_gives_the_padded_logits_and_gradients(kind, copies, device, tmp_path):
    conf = LORA | {"pretrained": write_model(tmp_path, kind), "lora_conf": {"init_lora_weights": False}}
    decoder, encoded = build_decoder("language_model", conf, 16, VOCABULARY).to(device).eval(), memory(device)
    heard = encoded.memory.repeat(copies, 1, 1), encoded.lengths.repeat(copies)
    targets, lengths = torch.randint(3, 60, (3 * copies, 6)).to(device), torch.tensor([2, 6, 1] * copies).to(device)
    inputs = torch.cat([torch.full_like(targets[:, :1], 2), targets[:, :-1]], dim=1)
    padded, rows = decoder(*heard, inputs)[torch.arange(6).to(device) < lengths[:, None]], []
    decoder.base.register_forward_pre_hook(lambda _, __, k: rows.extend(k["inputs_embeds"]), with_kwargs=True)
    packed, _ = decoder.teacher_force(*heard, targets, lengths)
    audio, text = 5 + 2 + 3, 3 * 3 + 2 + 6 + 1
    assert sum(map(len, rows)) == copies * (audio + text) and len(rows) == 1 + (copies > 1)
    assert torch.allclose(packed, padded, atol=1e-4)
    trained = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
    for ours, theirs in zip(*(torch.autograd.grad(x.square().mean(), trained) for x in (packed, padded)), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-4)


@torch.no_grad()
def test_it_reads_the_audio_then_the_prompt_and_keeps_one_copy_of_them(tmp_path):
    conf = LORA | {"pretrained": write_model(tmp_path), "train": "none"}
    decoder, encoded = build_decoder("language_model", conf, 16, VOCABULARY).eval(), memory()
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    text = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("<s> a low hum", add_special_tokens=False)
    words = stock.get_input_embeddings()(torch.tensor([*text, 7, 8]))
    inputs = torch.cat([words[:1], decoder.projector(encoded.memory[2, :6].reshape(3, 32)), words[1:]])
    ours = decoder(encoded.memory, encoded.lengths, torch.tensor([[2, 7, 8]] * 3))[2]
    assert torch.allclose(ours, stock(inputs_embeds=inputs[None]).logits[0, -3:, :60], atol=1e-4)

    shapes = []
    decoder.base.register_forward_pre_hook(
        lambda _, __, k: shapes.append(k["inputs_embeds"].shape[:2]), with_kwargs=True
    )
    (stepper := decoder.start(encoded)).log_probs()
    stepper.extend(torch.arange(3).repeat_interleave(10), torch.arange(30))
    stepper.log_probs()
    assert shapes == [(3, 1 + 5 + 2), (3, 1), (3, 10)]


@pytest.mark.parametrize(
    ("conf", "trained"),
    [({"bf16": True, "gradient_checkpointing": True}, 8), ({"train": "none"}, 0), ({"train": "all"}, 21)],
)
def test_what_is_trained_gets_a_gradient_in_fp32_and_nothing_else_is_stored(conf, trained, device, tmp_path):
    decoder = build_decoder("language_model", LORA | conf | {"pretrained": write_model(tmp_path)}, 16, VOCABULARY)
    encoded = memory(device)
    decoder.to(device).train()(encoded.memory, encoded.lengths, torch.full((3, 4), 5).to(device)).sum().backward()
    gradients = {name: p.grad.dtype for name, p in decoder.named_parameters() if p.grad is not None}
    assert gradients == dict.fromkeys(decoder.state_dict(), torch.float32) and len(gradients) == 4 + trained
    with pytest.raises(RuntimeError, match="Missing key"):
        decoder.load_state_dict(dict(list(decoder.state_dict().items())[:-1]))


@pytest.mark.slow
def test_a_recipe_packs_a_trained_lora_with_the_bases_revision_and_none_of_its_weights(work, hub, tmp_path):  # noqa: F811
    hub.repos["lab/lm"] = tmp_path / "lm"
    write_model(tmp_path / "lm")
    conf = "pretrained=lab/lm prompt=hum stack=2 projector_size=8"
    options = {"tag": "lm", "aac_args": f"--decoder language_model --decoder_conf {conf} --tokenizer lab/lm"}
    work.run(last="pack", **options)
    with zipfile.ZipFile(packed := work.root / "exp/lm/model.zip") as archive:
        card, state = json.loads(archive.read("model.json")), state_from_bytes(archive.read("model.safetensors"), "")
    assert card["architecture"]["decoder_conf"]["revision"] == hashlib.sha1(b"lab/lm").hexdigest()
    for stored in state, torch.load(work.root / "exp/lm/finetune/latest.pth"):
        assert {".lora_" in key for key in stored if ".base." in key} == {True}
    assert all(value.any() for key, value in state.items() if "lora_B" in key)

    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    captioner = Captioner.from_pretrained(packed, allow_import=True)
    assert hub.requests and not any("/main/" in path for _, path in hub.requests)
    for key, nbest in read_ranked(work.root / "exp/lm/decode/decode/synth_test/ranked.jsonl").items():
        found = captioner(read_mapping(work.root / "data/synth_test/wav.scp")[key])
        assert [c.text for c in found] == [h.text for h in nbest.hypotheses]
    with torch.no_grad():
        assert first_flaw(load_model(packed, allow_import=True).model.decoder, memory()) is None
    assert work.run(last="pack", **options) == []


def write_bart(folder, **changes):
    size = len(json.loads((tiny.write_tokenizer(folder) / "tokenizer.json").read_text())["model"]["vocab"])
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 16))}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.BartConfig(vocab_size=size, d_model=16, init_std=0.3, **sizes, **heads, **changes)
    (model := transformers.BartForConditionalGeneration(config).eval()).final_logits_bias.normal_()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def test_a_pretrained_bart_starts_with_the_librarys_logits(tmp_path):
    stock, encoded, tokens = write_bart(tmp_path), memory(), torch.randint(3, 30, (3, 5))
    conf = {"pretrained": str(tmp_path), "layers": 1, "heads": 2, "ffn_size": 16}
    vocabulary = Vocabulary(stock.config.vocab_size, 2, 1)
    ours = build_decoder("bart", conf, 16, vocabulary).eval()(encoded.memory, encoded.lengths, tokens)
    mask = torch.arange(9) < encoded.lengths[:, None]
    theirs = stock(encoder_outputs=(encoded.memory,), attention_mask=mask, decoder_input_ids=tokens).logits
    assert torch.allclose(ours, theirs, atol=1e-5)
    assert len(Bart.assets(conf)) == 1 and "pretrained" not in Bart.portable_conf(conf)
    with pytest.raises(AacError, match=r"does not fit the config. There, decoder_conf.heads is 2$"):
        build_decoder("bart", conf | {"heads": 4}, 16, vocabulary)


def test_a_bart_with_an_output_matrix_of_its_own_is_refused(tmp_path):
    size = write_bart(tmp_path, tie_word_embeddings=False).config.vocab_size
    conf = {"pretrained": str(tmp_path), "layers": 1, "heads": 2, "ffn_size": 16}
    with pytest.raises(AacError, match="the tying of the output matrix is False"):
        build_decoder("bart", conf, 16, Vocabulary(size, 2, 1))


@pytest.mark.slow
def test_training_starts_from_a_pretrained_bart_and_the_packed_model_does_not_need_it(work, tmp_path):
    stock = write_bart(folder := tmp_path / "bart")
    with pytest.raises(AacError, match="needs its own tokenizer"):
        work.experiment(tag="bart", aac_args=f"--decoder_conf pretrained={folder}")
    changes = f"--decoder_conf pretrained={folder} --tokenizer {folder} --optim_conf lr=1e-9"
    work.run(last="pack", tag="bart", aac_args=changes)
    shutil.rmtree(folder)
    decoder = load_model(work.root / "exp/bart/model.zip", allow_import=True).model.decoder
    assert torch.allclose(decoder.bart.layers[0].fc1.weight, stock.model.decoder.layers[0].fc1.weight, atol=1e-6)
