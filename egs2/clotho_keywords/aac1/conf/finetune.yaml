max_epoch: 12
epoch_clips: 7678       # two passes, so that validation takes less of the time
scheduler_conf: {warmup_steps: 20}
keep_nbest_models: 5    # which valid.acc.ave.pth averages
