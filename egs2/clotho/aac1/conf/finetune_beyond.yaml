max_epoch: 10
optim_conf: {lr: 1.0e-5}
scheduler_conf: {warmup_steps: 100}
