# The paper's decoding: nucleus sampling, hybrid reranking and the fluency filter.
method: sample
sample_conf:
  candidates: 50
  temperature: 0.5
  top_p: 0.95
rerank_conf:
  decoder: 0.3
  encoder: 0.7
  consensus: 0.0
tune_rerank: false      # true: choose the weights that are above 0 on the validation set
fluency: true
