# Holds a 7x chip in its fastest power state, as accelerator-microbenchmarks does.
LIBTPU_INIT_ARGS: [--xla_tpu_dvfs_p_state=7]
