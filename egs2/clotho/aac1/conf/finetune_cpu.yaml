max_epoch: 10
optim_conf: {lr: 1.0e-3}
