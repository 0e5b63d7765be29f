max_epoch: 30
scheduler_conf: {warmup_steps: 20}
keep_nbest_models: 5    # which valid.acc.ave.pth averages
