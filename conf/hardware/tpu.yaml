# TPU generations. `ray_name` is the spelling in Ray's labels. A pod type such as v5p-32 counts cores.
# v4 and v5p fuse a chip's two cores into one JAX device; 7x does not.
# Ray places the listed `topologies`, and in 3-D also any whole number of 4x4x4 cubes up to `largest`.
# `compiler_name` is libtpu's spelling, and `device_kind` is JAX's.
#
# `peaks` are for one chip. Links and PCIe are from the book "How to Scale Your Model", the rest from Google Cloud's
# TPU pages. Rates are one way, in GB/s. A figure that neither confirms is left out, and nothing is rated against it.
v4:
  ray_name: v4
  compiler_name: v4
  device_kind: TPU v4
  cores_per_chip: 2
  devices_per_chip: 1
  topologies: &small_3d [2x2x1, 2x2x2, 2x2x4, 2x4x4]
  largest: 12x12x16
  hbm_gib: 32
  peaks: {bf16_tflops: 275, hbm: 1200, ici_link: 45, ici_all_links: 270, pcie: 16}
v5e:
  ray_name: v5litepod
  compiler_name: v5e
  device_kind: TPU v5 lite
  cores_per_chip: 1
  devices_per_chip: 1
  topologies: &all_2d [1x1, 2x2, 2x4, 4x4, 4x8, 8x8, 8x16, 16x16]
  hbm_gib: 16
  peaks: {bf16_tflops: 197, hbm: 819, ici_link: 45, ici_all_links: 200, dcn: 3.125}
v5p:
  ray_name: v5p
  compiler_name: v5p
  device_kind: TPU v5
  cores_per_chip: 2
  devices_per_chip: 1
  topologies: *small_3d
  largest: 16x16x24
  hbm_gib: 95
  peaks: {bf16_tflops: 459, hbm: 2765, ici_link: 90, ici_all_links: 600, dcn: 6.25}
v6e:
  ray_name: v6e
  aliases: [trillium]
  compiler_name: v6e
  device_kind: TPU v6 lite
  cores_per_chip: 1
  devices_per_chip: 1
  topologies: *all_2d
  hbm_gib: 32
  peaks: {bf16_tflops: 918, hbm: 1638, ici_link: 90, ici_all_links: 400, dcn: 12.5, pcie: 32}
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
