# The paper's decoding, without the fluency filter.
fluency: false
tune_rerank: true
