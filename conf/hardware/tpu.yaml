# TPU generations. `ray_name` is the spelling in Ray's labels. A pod type such as v5p-32 counts cores.
# v4 and v5p fuse a chip's two cores into one JAX device; 7x does not.
# Ray places the listed `topologies`, and in 3-D also any whole number of 4x4x4 cubes up to `largest`.
v4:
  ray_name: v4
  cores_per_chip: 2
  devices_per_chip: 1
  topologies: &small_3d [2x2x1, 2x2x2, 2x2x4, 2x4x4]
  largest: 12x12x16
v5e:
  ray_name: v5litepod
  cores_per_chip: 1
  devices_per_chip: 1
  topologies: &all_2d [1x1, 2x2, 2x4, 4x4, 4x8, 8x8, 8x16, 16x16]
v5p:
  ray_name: v5p
  cores_per_chip: 2
  devices_per_chip: 1
  topologies: *small_3d
  largest: 16x16x24
v6e:
  ray_name: v6e
  cores_per_chip: 1
  devices_per_chip: 1
  topologies: *all_2d
7x:
  ray_name: v7x
  aliases: [tpu7x]
  cores_per_chip: 2
  devices_per_chip: 2
  topologies: *small_3d
  largest: 16x24x24
