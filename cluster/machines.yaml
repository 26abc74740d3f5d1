# What Google Cloud calls each generation of conf/hardware/tpu.yaml. Read from its pages and from public scripts.
#
# GKE: `gke_accelerator` is the nodes' label, and `gke_machine` is their machine type, where {chips} is the chips of one host.
#   With `workload_policy`, a node pool takes its topology from such a policy.
# TPU VMs: `vm_runtime` is the software version. A count of chips does not settle a 3-D topology, so those are asked for
#   by `vm_type` and topology. 7x has neither: the Cloud TPU API has no such type for it, and Ray's launcher refuses tpu7x-N.
v4:
  gke_accelerator: tpu-v4-podslice
  gke_machine: ct4p-hightpu-{chips}t
  vm_runtime: tpu-ubuntu2204-base
  vm_type: V4
v5e:
  gke_accelerator: tpu-v5-lite-podslice
  gke_machine: ct5lp-hightpu-{chips}t
  vm_runtime: v2-alpha-tpuv5-lite
v5p:
  gke_accelerator: tpu-v5p-slice
  gke_machine: ct5p-hightpu-{chips}t
  vm_runtime: v2-alpha-tpuv5
  vm_type: V5P
v6e:
  gke_accelerator: tpu-v6e-slice
  gke_machine: ct6e-standard-{chips}t
  vm_runtime: v2-alpha-tpuv6e
7x:
  gke_accelerator: tpu7x
  gke_machine: tpu7x-standard-{chips}t
  workload_policy: true
