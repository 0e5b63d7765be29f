"""An embedder with INSTRUCTOR-XL's sizes and T5's tokenizer, whose weights are random."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import T5Config, T5EncoderModel

from espnet2_aac.pretrained import hub_layouts
from espnet2_aac.pretrained.hub import fetch
from espnet2_aac.text_models import EMBEDDERS
from espnet2_aac.text_models.instructor import make_relus_in_place

XL = T5Config(d_model=1024, d_ff=16384, d_kv=128, num_heads=32, num_layers=24)  # T5-3B's encoder


def random_instructor_xl(scratch, size, device):
    t5 = modules.Transformer(str(fetch("google-t5/t5-small", hub_layouts.text_model)))
    dense = modules.Dense(XL.d_model, size, bias=False, activation_function=torch.nn.Identity())
    parts = [t5, modules.Pooling(XL.d_model), dense, modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(scratch / "instructor"), create_model_card=False)
    embedder = EMBEDDERS.build("instructor", {"model": str(scratch / "instructor")}, device)
    with torch.device("meta"):
        large = T5EncoderModel(XL)
    for parameter in large.to_empty(device=device).parameters():
        parameter.data.uniform_(-0.02, 0.02)
    make_relus_in_place(large)
    embedder._encoder.auto_model = large.eval()
    return embedder
