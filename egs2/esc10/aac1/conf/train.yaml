# The paper's structure at a size that two CPU cores train in minutes. Chosen on fold 4.

encoder: transformers
encoder_conf:
  model: openai/whisper-small
  layer: 3              # later blocks cost more and told the classes apart no better
  pad_to_window: false

model_conf:
  width: 96
  downsample_stride: 10 # a step for each 0.2 s
  downsample_kernel: 10
  max_steps: 90
  embedding_hidden_size: 256
postencoder_conf: {layers: 1, heads: 4, ffn_size: 192, kernel_size: 7}
decoder_conf: {layers: 2, heads: 4, ffn_size: 192}

embedder: sentence_transformers
embedder_conf:
  model: sentence-transformers/all-MiniLM-L6-v2

specaug_conf: {time_masks: 2}  # a bark or a sneeze is soon hidden altogether
max_epoch: 3
batch_size: 16
accum_grad: 1
optim_conf: {lr: 3.0e-3}
scheduler_conf: {warmup_steps: 20}
