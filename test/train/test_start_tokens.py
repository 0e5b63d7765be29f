import pytest
import torch
import transformers

from espnet2_aac.config.inference import BeamConf
from espnet2_aac.data.datadir import read_captions
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from espnet2_aac.model.decoder import Decoder
from espnet2_aac.model.language_model import LanguageModel
from espnet2_aac.model_io.load import load_model
from espnet2_aac.train.starting_weights import choose_start_tokens
from test.model.test_pretrained import write_model

WORDINGS = {"plain": "a siren rises and falls", "other": "then a siren is wailing loudly"}


@pytest.mark.slow
def test_the_start_token_decides_the_wording(work):
    """Both corpora have the same audio, so nothing else tells them apart."""
    source = work.root / "data" / "synth_train"
    for name, wording in WORDINGS.items():
        (folder := work.root / "data" / name).mkdir()
        (folder / "wav.scp").write_text((source / "wav.scp").read_text())
        (folder / "captions").write_text("".join(f"{key} {wording}\n" for key in read_captions(source)))
    options = {"tag": "two", "train_set": "plain", "pretrain_sets": "plain other", "mixup_source": "none"}
    options["aac_args"] = "--own_start_token other --max_epoch 20 --decoder_conf dropout=0"
    work.run(last="pretrain", **options)
    experiment = work.experiment(**options)
    assert experiment.finetune.own_start_token == []

    trained = load_model(work.root / "exp/two/pretrain/20epoch.pth", allow_import=True)
    workspace, tokenizer = experiment.workspace, trained.tokenizer
    captions = workspace.all_captions([*WORDINGS, "synth_valid"])
    other = choose_start_tokens(["other"], tokenizer, captions, trained.model.decoder)["other"]
    features = [torch.from_numpy(clip.read()) for clip in workspace.features("synth_test", True).features.values()]
    for start, wording in zip((tokenizer.eos_id, other), WORDINGS.values(), strict=True):
        with torch.no_grad():
            stepper = trained.model.decoder.start(trained.model.encode(*pad(features)))
        stepper.tokens[:] = start
        assert {tokenizer.decode(found[0].tokens) for found in beam_search(stepper, BeamConf(beams=1))} == {wording}


def test_a_set_that_is_not_trained_on_is_refused(finished):
    with pytest.raises(AacError, match="own_start_token: 'mixup' is not trained on.*closest: 'mixups'"):
        finished.output("pretrain", aac_args="--own_start_token mixup").check_config()


@pytest.mark.parametrize("train", ["lora", "all"])
def test_start_tokens_have_embeddings_that_differ_or_can_be_learned(pretrain, tmp_path, monkeypatch, train):
    """As in Qwen2.5, the vocabulary ends in tokens that were never trained."""
    folder, starts = write_model(tmp_path), set()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<extra{number}>" for number in range(5)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    last, base = len(tokenizer) - 1, transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = base.get_input_embeddings().weight.data
    rows[last], rows[last - 1], rows[last - 3] = 0, 1e-30, rows[last - 2] + 1e-6
    base.save_pretrained(folder)

    def teacher_force(decoder, *batch):
        starts.update(batch[4].tolist() if decoder.training else ())
        return Decoder.teacher_force(decoder, *batch)

    monkeypatch.setattr(LanguageModel, "teacher_force", teacher_force)
    args = f"--decoder language_model --tokenizer {folder} --decoder_conf pretrained={folder} projector_size=8"
    args += f" train={train} --own_start_token synth_train mixups --set_weights synth_train=1 mixups=1"
    pretrain(args, pretrain_sets="synth_train")
    assert starts == {"lora": {last - 2, last - 4}, "all": {last, last - 1}}[train]
