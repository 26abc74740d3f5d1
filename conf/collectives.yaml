# Every collective from 1 KiB to 64 MiB, all-reduce within and across hosts and slices, and the links.
pipeline: bench
stages:
  collective:
    op: [all_reduce, all_gather, reduce_scatter, all_to_all, ppermute, broadcast]
    size: {start: 1KiB, end: 64MiB, multiplier: 16}
    runs: 5
    warmup: 1
  extremes: {kind: collective, reduce: [max, min], size: 4MiB, runs: 5, warmup: 1}
  scopes:
    kind: collective
    scope: [within_host, across_hosts, across_slices]
    size: [1KiB, 16MiB]
    runs: 5
    warmup: 1
  link: {size: [1KiB, 16MiB], runs: 5, warmup: 1}
