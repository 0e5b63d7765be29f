# Three layers of BEATs, fused, and a language model with LoRA as the decoder.
base: train.yaml

feats_type: raw         # a dump of three layers would take three times the disk
encoder_conf: {layer: [4, 7, 10]}
fusion: features

decoder: language_model
decoder_conf: {pretrained: Qwen/Qwen2.5-7B, bf16: true, gradient_checkpointing: true}
tokenizer: Qwen/Qwen2.5-7B

# Clotho's own captions are a quarter of each epoch, and only they have the start token that decoding uses.
set_weights: {clotho_development: 1, audiocaps_train: 1.5, mixups: 1.5}
own_start_token: [audiocaps_train, mixups]
epoch_clips: 40000

batch_size: 16
accum_grad: 4
optim_conf: {lr: 1.0e-4}
use_amp: true
