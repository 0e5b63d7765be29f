# What differs from pre-training.
max_epoch: 40
accum_grad: 4           # 128 clips an update
optim_conf:
  lr: 2.0e-5
