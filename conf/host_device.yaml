# Host transfers in both directions, of one array sharded over two devices, from 1 MiB to 32 GiB.
pipeline: bench
stages:
  host_device:
    total_size: [1MiB, 16MiB, 128MiB, 256MiB, 512MiB, 1GiB, 2GiB, 4GiB, 8GiB, 16GiB, 32GiB]
    devices: 2
    runs: 20
