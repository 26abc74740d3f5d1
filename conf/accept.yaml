# Checks a new slice, and names any host, device or link that is slow or computes wrong values.
pipeline: accept
stages:
  host_device: {size: 32MiB, runs: 9, warmup: 1}
  memory: {op: [copy, triad], runs: 9, warmup: 1}
  matmul: {out_dtype: bfloat16, runs: 9, warmup: 1}
  link: {size: 4MiB, runs: 7, warmup: 1}
  collective: {op: [all_reduce, all_gather, all_to_all], size: 4MiB, runs: 5, warmup: 1}
  spmd: {check: [smoke, hosts]}
  soak: {duration: 20}
