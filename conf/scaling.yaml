# Host transfers and collectives on 1, 2, 4... hosts, with speed-up, efficiency and a latency fit.
pipeline: scaling
stages:
  host_device: {size: 16MiB, runs: 10}
  collective: {op: [all_reduce, all_gather], size: [4KiB, 64KiB, 1MiB, 16MiB], runs: 10}
