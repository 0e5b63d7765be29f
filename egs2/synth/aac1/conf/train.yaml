# The paper's structure, small enough to learn five simple sounds on a CPU in a minute. It downloads nothing.

encoder: beats
encoder_conf:
  checkpoint: none      # untrained: these sounds differ enough in a random projection
  layer: 1
  sizes: {patch_width: 64, width: 64, ffn_size: 128, heads: 4, layers: 1}

model_conf:
  width: 64
  downsample_stride: 8  # a step for each 0.16 s: all 8 bands of BEATs at once
  downsample_kernel: 8
  max_steps: 32
  embedding_hidden_size: 128
postencoder_conf: {layers: 1, heads: 4, ffn_size: 128, kernel_size: 7, dropout: 0.0}
decoder_conf: {layers: 2, heads: 4, ffn_size: 128, dropout: 0.0}

tokenizer: from_captions
embedder: hashed_words

specaug_conf: {freq_masks: 0, time_masks: 1}  # a beep lies in a single band
max_epoch: 3
batch_size: 8
accum_grad: 1
optim_conf: {lr: 6.0e-3}
scheduler_conf: {warmup_steps: 15}
