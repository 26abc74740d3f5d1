# TPU generations. `ray_name` is the spelling in Ray's labels. A pod type such as v5p-32 counts cores.
# v4 and v5p fuse a chip's two cores into one JAX device; 7x does not.
# Ray places the listed `topologies`, and in 3-D also any whole number of 4x4x4 cubes up to `largest`.
# `compiler_name` is libtpu's spelling. `device_kind` is JAX's, which also knows the chip by its `other_kinds`.
#
# `peaks` are for one chip. Links and PCIe are from the book "How to Scale Your Model", the rest from Google Cloud's
# TPU pages. Rates are one way, in GB/s. A figure that neither source gives is left out, so no result is compared with it.
# JAX's own table agrees to within its rounding, except where a comment says otherwise.
#
# `published` holds what others have measured on real chips. A case matches if it has that `kind`, `op` and `params`, runs
# on a pod that fits `pod`, and every parameter of `sized_by` has one of the sizes in `rates`. Nothing is inferred for other sizes.
# A rate is for one device, in the summary's `bus` where the op has one, and else in its GB/s or TFLOP/s.
# `accept` requires that rate only if the case also has the parameters of `judged_with`.
v4:
  ray_name: v4
  compiler_name: v4
  device_kind: TPU v4
  cores_per_chip: 2
  devices_per_chip: 1
  topologies: &small_3d [2x2x1, 2x2x2, 2x2x4, 2x4x4]
  largest: 12x12x16
  hbm_gib: 32
  # JAX has 1230 GB/s of HBM, which Google's page rounds to 1200.
  peaks: {bf16_tflops: 275, hbm: 1200, ici_link: 45, ici_all_links: 270, pcie: 16}
v5e:
  ray_name: v5litepod
  compiler_name: v5e
  device_kind: TPU v5 lite
  other_kinds: [TPU v5e]
  cores_per_chip: 1
  devices_per_chip: 1
  topologies: &all_2d [1x1, 2x2, 2x4, 4x4, 4x8, 8x8, 8x16, 16x16]
  hbm_gib: 16
  peaks: {bf16_tflops: 197, hbm: 819, ici_link: 45, ici_all_links: 200, dcn: 3.125}
  published:
    # 810.9 and 849.0 Gbit/s for a host of 8 chips, over 8 bits and 8 devices.
    - &v5e_transfer
      kind: host_device
      op: h2d
      params: {mode: all, devices: null, direction: each}
      judged_with: {strategy: pinned}
      pod: {devices_per_host: 8}
      sized_by: [size]
      rates: {64MiB: 12.67}
      clock: host
      how: raw DMA with pinned memory
      source: google/tpu-raiden at 041adec, tpu_raiden/benchmarks/h2d_d2h_gating_baselines.json
    - {<<: *v5e_transfer, op: d2h, rates: {64MiB: 13.27}}
v5p:
  ray_name: v5p
  compiler_name: v5p
  device_kind: TPU v5
  other_kinds: [TPU v5p]
  cores_per_chip: 2
  devices_per_chip: 1
  topologies: *small_3d
  largest: 16x16x24
  # JAX has all 96 GiB, of which the system keeps one. It has 2460 GB/s, with no source, where Google's page has 2765.
  # A ceiling must not be too low, so this is the higher.
  hbm_gib: 95
  peaks: {bf16_tflops: 459, hbm: 2765, ici_link: 90, ici_all_links: 600, dcn: 6.25}
v6e:
  ray_name: v6e
  aliases: [trillium]
  compiler_name: v6e
  device_kind: TPU v6 lite
  other_kinds: [TPU v6e]
  cores_per_chip: 1
  devices_per_chip: 1
  topologies: *all_2d
  hbm_gib: 32
  peaks: {bf16_tflops: 918, hbm: 1638, ici_link: 90, ici_all_links: 400, dcn: 12.5, pcie: 32}
  published:
    - &matmul
      kind: matmul
      op: matmul
      params: {dtype: bfloat16}
      judged_with: {out_dtype: bfloat16}
      sized_by: [m, k, n]
      rates: {8192: 827.5}
      clock: device
      how: by trace, with a raised VMEM limit
      source: &v6e_recipes AI-Hypercomputer/tpu-recipes at e490ac9, microbenchmarks/README.md
    - {<<: *matmul, rates: {8192: 754.2}, clock: host, how: "one launch by the host's clock, with a raised VMEM limit"}
    # It counts the bytes read and the bytes written, as `bus` does.
    - &copy
      kind: memory
      op: copy
      params: {}
      sized_by: [size]
      rates: {32MiB: 1359.6}
      clock: device
      how: by trace
      source: *v6e_recipes
7x:
  ray_name: v7x
  aliases: [tpu7x, ironwood]
  compiler_name: tpu7x
  device_kind: TPU7x
  cores_per_chip: 2
  devices_per_chip: 2
  topologies: *small_3d
  largest: 16x24x24
  hbm_gib: 192
  peaks: {bf16_tflops: 2307, hbm: 7380, ici_all_links: 600, dcn: 12.5}
  published:
    - <<: *matmul
      rates: {128: 2.59, 256: 18.29, 512: 105.1, 1024: 349.7, 2048: 679.3, 4096: 892.9, 16384: 950.1, 32768: 956.4}
      how: by trace
      source: AI-Hypercomputer/tpu-recipes at 4bc914a, microbenchmarks/ironwood/README.md
    - <<: *copy
      rates:
        {2MiB: 1379.3, 4MiB: 2249.7, 8MiB: 2246.1, 16MiB: 2757.3, 32MiB: 3009.8, 64MiB: 3097.2, 128MiB: 3176.5,
         256MiB: 3167.1, 512MiB: 3199.0, 1GiB: 3198.4, 2GiB: 3203.5, 4GiB: 3197.9, 8GiB: 3210.5}
      source: AI-Hypercomputer/tpu-recipes at 4bc914a, microbenchmarks/ironwood/hbm/hbm.md
    # One device of each of four chips. They give 71.8, 129.2, 161.9, 174.8 and 178.8 GB/s, counting a shard six times.
    # S is four shards, and `bus` counts three.
    - kind: collective
      op: all_gather
      params: {mesh: 2x2x2, axes: xy}
      pod: {topology: 2x2x1}
      sized_by: [size]
      rates: {1MiB: 35.89, 4MiB: 64.59, 16MiB: 80.95, 64MiB: 87.38, 256MiB: 89.39}
      clock: device
      how: by trace
      source: AI-Hypercomputer/tpu-recipes at 4bc914a, microbenchmarks/ironwood/collectives/all_gather.md
    # 192.9 and 188.2 GB/s for a host of 8 devices.
    - &7x_transfer
      <<: *v5e_transfer
      rates: {512MiB: 24.11}
      source: google/tpu-raiden at 7ed48c6, examples/microbenchmarks/RAW_TRANSFER.md
    - {<<: *7x_transfer, op: d2h, rates: {512MiB: 23.53}}
