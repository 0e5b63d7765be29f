# CLAP beside the paper's two scores, with all weights chosen on the validation set.
base: decode.yaml
rerank_conf: {decoder: 0.3, encoder: 0.35, clap: 0.35}
tune_rerank: true
