# The pjrt and ifrt clients side by side: call overhead, ResNet-50 training and Llama decoding.
# The sizes suit CPU hosts. docs/stages.md gives sizes for a TPU pod.
pipeline: bench
stages:
  runtime: {op: [execute, replicated], arrays: [1, 300], calls: 20, runs: 10, client: [pjrt, ifrt]}
  dispatch: {kind: runtime, op: [dynamic, static], runs: 10}
  resnet50: {batch: 2, image_size: 64, dtype: bfloat16, runs: 3, warmup: 1, client: [pjrt, ifrt]}
  llama_decode: {model: tiny, prompt_tokens: 16, tokens: 16, dtype: float32, runs: 5, client: [pjrt, ifrt]}
