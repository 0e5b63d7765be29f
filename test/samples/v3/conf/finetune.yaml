max_epoch: 1
