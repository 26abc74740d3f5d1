# Tests the assumptions that only a real TPU can confirm, the riskiest last, and says which held.
pipeline: first_contact
timeouts: {compile: 240, case: 300}
retry: {failures: 0, errors_in_a_row: 100}
drill: {kind: kill, host: 0, stage: restart}
stages:
  numbering: {kind: spmd, check: [axis_index, psum, process_local, permuted_mesh]}
  transfers: {kind: host_device, size: 32MiB, strategy: [simple, pipelined, chunked], runs: 3, warmup: 1}
  ceilings: {kind: memory, op: triad, runs: 3, warmup: 1}
  products: {kind: matmul, dtype: [bfloat16, float32], out_dtype: bfloat16, runs: 3, warmup: 1}
  collectives:
    kind: collective
    op: [all_reduce, all_gather, reduce_scatter, all_to_all, ppermute, broadcast]
    size: 1MiB
    runs: 3
    warmup: 1
  links: {kind: link, size: 1MiB, runs: 3, warmup: 1}
  tolerances: {kind: spmd, check: [rounding, narrow_matmuls, special_values, random_uniform, fsdp_gradients]}
  model: {kind: llama_decode, model: tiny, prompt_tokens: 8, tokens: 4, runs: 1, warmup: 0}
  soak: {duration: 2}
  ifrt: {kind: spmd, check: [psum, donation, reshard_2d], client: ifrt}
  fallback: {kind: function, target: "xrt.examples.spectrum:build", runs: 1, warmup: 0}
  float8: {kind: matmul, m: 256, k: 256, n: 256, dtype: float8, out_dtype: bfloat16, runs: 1, warmup: 0}
  slices: {kind: collective, scope: across_slices, size: 1MiB, runs: 3, warmup: 1}
  copies: {kind: spmd, check: copy}
  memory_limit: {kind: memory, op: copy, size: 1TiB, runs: 1, warmup: 0}
  pinned: {kind: host_device, size: 32MiB, strategy: pinned, runs: 3, warmup: 1}
  traces: {kind: memory, op: copy, runs: 3, warmup: 1}
  # Larger than libtpu's default premapped buffer. On CPU hosts, the pipeline uses a smaller size.
  premapped: {kind: host_device, size: 5GiB, devices: 1, runs: 2, warmup: 1}
  waits: {kind: collective, scope: within_slice, size: 4MiB, repeats: 8, runs: 3, warmup: 1}
  sub_meshes: {kind: spmd, check: [psum, subset_of_hosts]}
  restart: {kind: spmd, check: psum}
