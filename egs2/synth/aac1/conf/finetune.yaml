max_epoch: 7
optim_conf: {lr: 4.0e-3}
