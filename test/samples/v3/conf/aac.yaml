accum_grad: 1
batch_size: 4
decoder_conf:
  ffn_size: 4
  heads: 1
  layers: 1
  max_tokens: 32
embedder: lengths:Lengths
encoder_conf:
  checkpoint: null
  layer: 1
  sizes:
    buckets: 8
    ffn_size: 4
    heads: 1
    layers: 1
    patch_width: 4
    position_groups: 1
    position_kernel: 2
    width: 4
max_epoch: 1
model_conf:
  downsample_stride: 8
  embedding_hidden_size: 4
  max_steps: 190
  width: 4
optim_conf:
  lr: 0.02
postencoder_conf:
  ffn_size: 4
  heads: 1
  kernel_size: 3
  layers: 1
scheduler_conf:
  warmup_steps: 1
tokenizer: conf/tokenizer
use_tensorboard: false
