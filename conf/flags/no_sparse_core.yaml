# Keeps collectives on the TensorCore, where 7x would hand the larger ones to its SparseCores.
LIBTPU_INIT_ARGS:
  - --xla_tpu_enable_sparse_core_collective_offload_all_reduce=false
  - --xla_tpu_enable_sparse_core_collective_offload_all_gather=false
  - --xla_tpu_enable_sparse_core_collective_offload_reduce_scatter=false
