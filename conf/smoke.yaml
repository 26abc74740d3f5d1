# A quick pass over transfers, a collective and the checks: does this pod work at all?
pipeline: bench
stages:
  host_device: {size: [1MiB, 16MiB], strategy: simple, runs: 5, warmup: 1}
  collective: {op: all_reduce, size: [1KiB, 1MiB], runs: 5, warmup: 1}
  spmd: {check: smoke}
