# TPU generations. `ray_name` is the spelling in Ray's labels. A pod type such as v5p-32 counts cores.
# v4 and v5p fuse a chip's two cores into one JAX device; 7x does not.
v4: {ray_name: v4, aliases: [], dimensions: 3, cores_per_chip: 2, devices_per_chip: 1}
v5e: {ray_name: v5litepod, aliases: [], dimensions: 2, cores_per_chip: 1, devices_per_chip: 1}
v5p: {ray_name: v5p, aliases: [], dimensions: 3, cores_per_chip: 2, devices_per_chip: 1}
v6e: {ray_name: v6e, aliases: [], dimensions: 2, cores_per_chip: 1, devices_per_chip: 1}
7x: {ray_name: v7x, aliases: [tpu7x], dimensions: 3, cores_per_chip: 2, devices_per_chip: 2}
