# Reward training after fine-tuning: ./run.sh --reward_config conf/reward.yaml
max_epoch: 6
epoch_clips: 3839
optim_conf: {lr: 6.0e-4}
scheduler_conf: {warmup_steps: 10}
best_model_criterion: [[valid, cider_d, max]]
keep_nbest_models: 1

losses: {cross_entropy: 0.02, info_nce: 0.2}  # beside the reward, which weighs 1
losses_conf:
  reward: {stock_phrases: 0.3}
