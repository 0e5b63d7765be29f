# The paper's structure at a size that one CPU core trains in minutes.

feats_type: extracted   # a row for each keyword, which stage 2 embeds

model_conf:
  width: 128
  downsample_stride: 1  # a step for each keyword
  downsample_kernel: 1
  max_steps: 24
  embedding_hidden_size: 512
# Keywords have no neighbours to convolve. Dropout would cost time, and few epochs do not need it.
postencoder_conf: {layers: 1, heads: 4, ffn_size: 192, kernel_size: 1, dropout: 0.0}
decoder_conf: {layers: 2, heads: 4, ffn_size: 256, dropout: 0.0}

tokenizer: from_captions
tokenizer_conf: {vocab_size: 2500}
embedder: sentence_transformers
embedder_conf:
  model: sentence-transformers/all-MiniLM-L6-v2

loss_conf: {infonce_temperature: 0.2}
specaug: false
augmentations: [token_dropout]
augmentations_conf:
  token_dropout: {share: 0.2}

# There is nothing else to pre-train on, so this phase is only the warm-up.
max_epoch: 1
batch_size: 64
accum_grad: 1
num_workers: 1
optim_conf: {lr: 3.0e-3, weight_decay: 0.05}
scheduler_conf: {warmup_steps: 50}
