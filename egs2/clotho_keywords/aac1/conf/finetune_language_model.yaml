# Few and long epochs: a validation takes most of the time of a pass.
max_epoch: 2
epoch_clips: 15356      # four passes
scheduler_conf: {warmup_steps: 20}
keep_nbest_models: 1
