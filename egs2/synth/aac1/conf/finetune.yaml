max_epoch: 10
optim_conf: {lr: 4.0e-3}
