output_dir: exp/tiny/pretrain
workdir: .
pretrained_model: null
train_set:
- mixup_rule
valid_set: valid
resume: true
encoder: beats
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
freeze_encoder: true
feats_type: dumped
feats_bits: 16
feats_precision: fp32
fusion: null
fusion_conf: {}
postencoder: conformer
postencoder_conf:
  ffn_size: 4
  heads: 1
  kernel_size: 3
  layers: 1
model_conf:
  width: 4
  downsample_stride: 8
  downsample_kernel: null
  max_steps: 190
  embedding_hidden_size: 4
decoder: bart
decoder_conf:
  layers: 1
  heads: 1
  ffn_size: 4
  dropout: 0.1
  max_tokens: 32
tokenizer: conf/tokenizer
tokenizer_conf: {}
embedder: lengths:Lengths
embedder_conf: {}
loss_conf:
  label_smoothing: 0.1
  infonce_weight: 1.0
  infonce_temperature: 0.5
losses: {}
losses_conf: {}
specaug: true
specaug_conf:
  time_warp_window: 5
  freq_masks: 2
  freq_mask_ratio: 0.5
  time_masks: 5
  time_mask_ratio: 0.12
augmentations: []
augmentations_conf: {}
init_param: []
epoch_clips: null
set_weights: {}
own_start_token: []
max_epoch: 1
valid_batch_size: null
num_workers: 4
log_interval: null
unused_parameters: false
detect_anomaly: false
cudnn_benchmark: false
cudnn_deterministic: true
use_tensorboard: false
use_matplotlib: false
use_wandb: false
wandb_project: null
wandb_entity: null
wandb_name: null
batch_size: 4
accum_grad: 1
optim: adamw
optim_conf:
  lr: 0.02
  weight_decay: 0.001
scheduler: warmuplineardecay
scheduler_conf:
  warmup_steps: 1
grad_clip: 1.0
grad_noise: false
freeze_param: []
use_amp: false
use_tf32: false
seed: 0
best_model_criterion:
- - valid
  - acc
  - max
val_scheduler_criterion:
- valid
- loss
early_stopping_criterion:
- valid
- acc
- max
patience: null
keep_nbest_models:
- 1
start_from: null
