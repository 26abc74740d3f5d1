# Each device's memory bandwidth and matmul rate, to find a slow chip.
pipeline: bench
stages:
  memory: {runs: 5, warmup: 1}
  matmul: {runs: 5, warmup: 1}
