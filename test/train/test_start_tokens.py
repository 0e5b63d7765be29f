import pytest
import torch

from espnet2_aac.config.inference import BeamConf
from espnet2_aac.data.datadir import read_captions
from espnet2_aac.decode.beam import beam_search
from espnet2_aac.encoders.base import pad
from espnet2_aac.errors import AacError
from espnet2_aac.model_io.load import load_model
from espnet2_aac.train.examples import start_tokens

WORDINGS = {"plain": "a siren rises and falls", "other": "then a siren is wailing loudly"}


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
    own = start_tokens(["other"], tokenizer, workspace.all_captions([*WORDINGS, "synth_valid"]))["other"]
    features = [torch.from_numpy(clip.read()) for clip in workspace.features("synth_test", True).features.values()]
    for start, wording in zip((tokenizer.eos_id, own), WORDINGS.values(), strict=True):
        with torch.no_grad():
            stepper = trained.model.decoder.start(trained.model.encode(*pad(features)))
        stepper.tokens[:] = start
        assert {tokenizer.decode(found[0].tokens) for found in beam_search(stepper, BeamConf(beams=1))} == {wording}


def test_a_set_that_is_not_trained_on_is_refused(finished):
    with pytest.raises(AacError, match="own_start_token: 'mixup' is not trained on.*closest: 'mixups'"):
        finished.output("pretrain", aac_args="--own_start_token mixup").check_config()
