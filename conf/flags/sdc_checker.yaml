# libtpu's own checker for silent data corruption runs each op twice, and halts the chip if the two differ.
# Programs take up to about 2.5 times as long, so do not compare timings that were taken with this flag.
LIBTPU_INIT_ARGS: [--xla_tpu_enable_sdc_checker=true]
