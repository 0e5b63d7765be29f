max_epoch: 8
optim_conf: {lr: 2.0e-3}
