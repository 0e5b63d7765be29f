max_epoch: 2
scheduler_conf: {warmup_steps: 10}
best_model_criterion: [[valid, cider_d, max]]

losses: {cross_entropy: 0.02, info_nce: 0.2}
losses_conf:
  reward: {stock_phrases: 0.3}
