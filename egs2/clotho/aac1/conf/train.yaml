# The paper's model and its pre-training. docs/configuration.md lists every key.

encoder: beats          # its weights come from BEATS in db.sh
encoder_conf:
  layer: 10

model_conf:
  width: 768
  downsample_stride: 3

postencoder: conformer
postencoder_conf:
  layers: 2
  heads: 12
  ffn_size: 1536

decoder_conf:
  layers: 6
  heads: 16
  ffn_size: 3072

embedder: instructor
embedder_conf:
  model: hkunlp/instructor-xl

max_epoch: 10
batch_size: 32          # on one device, so InfoNCE has 31 negatives
accum_grad: 2           # 64 clips an update, on any number of GPUs
optim_conf:
  lr: 2.0e-4
scheduler_conf:
  warmup_steps: 1000
use_amp: false          # true: bf16 on a GPU
