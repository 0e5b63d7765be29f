"""Tiny models in the formats of the real ones, and an experiment that trains in a second."""

import json
import re
from pathlib import Path

import numpy as np
import soundfile
import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from espnet2_aac.corpora import scenes, synth
from espnet2_aac.recipe.options import read_command_line

ROOT = Path(__file__).parents[2]
TEMPLATE = ROOT / "egs2" / "TEMPLATE" / "aac1"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BEATS_SIZES = {"patch_width": 16, "width": 16, "ffn_size": 32, "heads": 2, "layers": 2, "position_kernel": 8}


def noise(seconds, rate=16000, seed=0):
    return (0.1 * np.random.default_rng(seed).standard_normal(int(seconds * rate))).astype(np.float32)


def write_noise(path, seconds=1.0, rate=16000, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise(seconds, rate, seed), rate)
    return path


def caption_model(seed=0, vocab_size=12, sharpness=8.0, embedding_size=6):
    """Random weights, scaled up so that its captions depend on the audio and end at different lengths."""
    from espnet2_aac.config.model import Architecture, ModelConf
    from espnet2_aac.model.caption_model import CaptionModel

    torch.manual_seed(seed)
    architecture = Architecture(
        feature_size=8,
        embedding_size=embedding_size,
        vocab_size=vocab_size,
        model_conf=ModelConf(width=16, max_steps=40, embedding_hidden_size=8),
        postencoder_conf={"layers": 2, "heads": 2, "ffn_size": 16, "kernel_size": 5},
        decoder_conf={"layers": 2, "heads": 2, "ffn_size": 16},
    )
    model = CaptionModel(architecture).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(
                parameter * sharpness if parameter.ndim == 2 else parameter + 0.1 * torch.randn_like(parameter)
            )
        model.decoder.output_bias[1] = -100  # never the padding token, which transformers treats apart
    return model


def write_tokenizer(folder):
    """A word for each that the synthetic captions use, so that the output layer is small."""
    texts = [text for table in (synth._PHRASES, scenes._TEMPLATES) for texts in table.values() for text in texts]
    words = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set(re.findall("[a-z]+", " ".join(texts))))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:4])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


def write_detector(folder, disfluent_word="zzz"):
    """In FENSE's format: a BERT whose weights are set so that exactly the captions with one word are errors."""
    from aac_metrics.functional.fer import BERTFlatClassifier
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", disfluent_word]
    config = BertConfig(vocab_size=6, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    BertModel(config).save_pretrained(folder / "bert")
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder / "bert")
    classifier = BERTFlatClassifier(str(folder / "bert"), 6)
    attention = classifier.encoder.encoder.layer[0].attention
    with torch.no_grad():
        for name, parameter in classifier.named_parameters():
            parameter.fill_("LayerNorm.weight" in name)
        classifier.encoder.embeddings.word_embeddings.weight[5, :2] = torch.tensor([1.0, -1.0])
        attention.self.value.weight.copy_(torch.eye(4))
        attention.output.dense.weight.copy_(torch.eye(4))
        classifier.clf.weight[5, 0], classifier.clf.bias[5] = 10, -5
    state = classifier.state_dict() | {"encoder.embeddings.position_ids": torch.arange(512)[None]}
    path = folder / "echecker_clotho_audiocaps_base.ckpt"
    torch.save({"model_type": str(folder / "bert"), "num_classes": 6, "state_dict": state}, path)
    return path


def write_configs(folder):
    """The options of run.sh for a model that trains in a second."""
    train = {
        "encoder_conf": {"checkpoint": None, "layer": 1, "sizes": BEATS_SIZES},
        "model_conf": {"width": 16, "downsample_stride": 8, "max_steps": 24, "embedding_hidden_size": 16},
        "postencoder_conf": {"layers": 1, "heads": 2, "ffn_size": 16, "kernel_size": 3},
        "decoder_conf": {"layers": 1, "heads": 2, "ffn_size": 16},
        "tokenizer": str(write_tokenizer(folder / "tokenizer")),
        "embedder": "test.support.toy:WordEmbedder",
        "max_epoch": 2,
        "batch_size": 4,
        "accum_grad": 1,
        "optim_conf": {"lr": 0.02},
        "scheduler_conf": {"warmup_steps": 1},
    }
    configs = {
        "aac": train,
        "finetune": {"max_epoch": 3},
        "inference": {"fluency": False, "sample_conf": {"candidates": 8}},
    }
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return {f"{name}_config": str(folder / f"{name}.yaml") for name in configs} | {
        "ngpu": "0",
        "tag": "tiny",
        "train_set": "synth_train",
        "valid_set": "synth_valid",
        "test_sets": "synth_test",
        "mixup_count": "12",
        "metrics": "bleu_1 cider_d",
        "inference_tag": "decode",
    }


def shell_defaults():
    return read_command_line([], caller=".")
