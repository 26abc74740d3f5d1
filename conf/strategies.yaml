# Every way to move data between a host and its devices, side by side.
pipeline: bench
stages:
  strategies: {kind: host_device, size: 64MiB, strategy: [simple, pipelined, pinned, chunked], runs: 10}
  sharing: {kind: host_device, size: 64MiB, mode: [alone, all], direction: [each, both], runs: 10}
