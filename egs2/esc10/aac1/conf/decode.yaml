# The paper's decoding, without the download of FENSE's detector.
fluency: false
tune_rerank: true
