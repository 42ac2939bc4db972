library: precast_kernels
version: 0.2.0
selftest: precast_kernels.selftest:cases
tune: precast_kernels.tuning:operations
tuning: precast_kernels:h100_tuning.json
targets: [sm90, sm100, sm103, sm120, gfx950]
family: [sm120]   # so that its binaries also run on sm121

include:
  - precast_kernels.fp4:kernels.yaml
  - precast_kernels.fp4_gemm:kernels.yaml
  - precast_kernels.fp4_layers:kernels.yaml
  - precast_kernels.sparse_index:kernels.yaml
  - precast_kernels.sol:kernels.yaml
  - precast_kernels.index_cache:kernels.yaml
  - precast_kernels.sparse_attn:kernels.yaml

# The indexer's kernels. A config's hints are for fp4_indexer/plan.py:
#   start_cost       the time that a CTA takes to start, as a number of pages
#   row_cost         a row's time, relative to the other prefill configs; 1 by default
#   max_ctas_per_sm  a limit that the record doesn't show: that of tensor memory
x-indexer:
  operands: &indexer_operands
    q_fp4: {type: byte*, align: 16, shape: [total_q, heads_q, 64]}
    k_fp4: {type: byte*, align: 16, shape: [pool_pages, heads_k, 128, 64]}
    q_scale: {type: byte*, align: 16}   # blocked, as storage or as view, so of either shape
    k_scale: {type: byte*, align: 16}
    scores: {type: f32*, output: true, shape: [heads_q, max_pages, total_q]}
    cu_seqlens_q: i32*
    cu_seqlens_k: i32*
    cu_page_offsets: i32*
    kv_indices: i32*
    qo_offset: {type: i32*, optional: true}
    batch: i32
    total_q: i32
    heads_q: i32
    heads_k: i32
    max_seqlen_k: i32
    tile_queries: i32
    tile_heads: i32
  args: &indexer_args
    <<: *indexer_operands
    query_tiles: i32
    pages_per_split: i32
    work_tiles: i32
  persistent_args: &persistent_args
    <<: *indexer_operands
    causal: i32
    start_cost: i32
    fill_tokens: i32
    ctas: i32
  axes: &indexer_axes
    fp4_format: [mxfp4, nvfp4]
    causal: [false, true]
    compact_schedule: [false, true]
  prefill: &prefill {FORMAT: $fp4_format, CAUSAL: $causal, COMPACT: $compact_schedule, DECODE: false}
  decode: &decode {FORMAT: $fp4_format, CAUSAL: $causal, COMPACT: $compact_schedule, DECODE: true}
  mma: &mma precast_kernels.fp4_indexer.impls.sm90_mma:MmaIndexer
  wgmma: &wgmma precast_kernels.fp4_indexer.impls.sm90_wgmma:WgmmaIndexer
  triton: &triton
    toolchain: triton
    source: precast_kernels.fp4_indexer.impls.dot_scaled_triton:block_scores
    grid: work_tiles
  sm90_rows128: &sm90_rows128
    constants: {TILE_M: 128, CTAS_PER_SM: 2, CONSUMERS: 1, STAGES: 3, PRODUCER_REGISTERS: 80}
    hints: {start_cost: 2, row_cost: 1.27}
  sm100_rows128: &sm100_rows128
    constants: {TILE_M: 128}
    options: {num_warps: 4}
    descriptors: {k_fp4: [1, 1, 128, 64]}
    hints: {start_cost: 8, max_ctas_per_sm: 2}
  sm120_rows128: &sm120_rows128   # TMA would lengthen its loop, and with 8 warps only one CTA fits
    constants: {TILE_M: 128}
    options: {num_warps: 4}
    hints: {start_cost: 4}
  gfx950_rows128: &gfx950_rows128
    constants: {TILE_M: 128}
    options: {num_warps: 8}
    hints: {start_cost: 4}
  rows32: &rows32
    constants: {TILE_M: 32}
    options: {num_warps: 4, maxnreg: 168}
    hints: {start_cost: 4}

kernels:
  fp4_indexer_prefill:
    args: *indexer_args
    axes: *indexer_axes
    exclude:
      - causal: false
        compact_schedule: true
        reason: without a causal mask every work tile has work
    builds:
      - targets: [sm90]
        toolchain: cute
        source: *wgmma
        constants: *prefill
        configs:
          rows384:
            constants: {TILE_M: 384, CTAS_PER_SM: 1, CONSUMERS: 2, STAGES: 4, PRODUCER_REGISTERS: 88}
            hints: {start_cost: 2}
          rows128: *sm90_rows128
      - <<: *triton
        targets: [sm100, sm103]
        constants: *prefill
        configs: {rows128: *sm100_rows128}
      - <<: *triton
        targets: [sm120]
        constants: *prefill
        configs: {rows128: *sm120_rows128}
      - <<: *triton
        targets: [gfx950]
        when: {fp4_format: nvfp4}
        constants: {<<: *prefill, NATIVE: false}
        configs: {rows128: *gfx950_rows128}
      - <<: *triton
        targets: [gfx950]
        constants: *prefill
        configs: {rows128: *gfx950_rows128}

  fp4_indexer_decode:
    args: *indexer_args
    axes: *indexer_axes
    builds:
      - targets: [sm90]
        toolchain: cute
        source: *wgmma
        constants: *decode
        configs:
          rows16:
            source: *mma
            constants: {TILE_M: 16, CTAS_PER_SM: 4, STAGES: 1}
            hints: {start_cost: 4}
          rows32:
            source: *mma
            constants: {TILE_M: 32, CTAS_PER_SM: 3, STAGES: 2}
            hints: {start_cost: 4}
          rows64:
            constants: {TILE_M: 64, CTAS_PER_SM: 2, CONSUMERS: 1, STAGES: 3, PRODUCER_REGISTERS: 104}
            hints: {start_cost: 3}
          rows128: *sm90_rows128
      - <<: *triton
        targets: [sm100, sm103]
        constants: *decode
        configs: {rows128: *sm100_rows128}
      - <<: *triton
        targets: [sm120]
        constants: *decode
        configs: {rows32: *rows32, rows128: *sm120_rows128}
      - <<: *triton
        targets: [gfx950]
        when: {fp4_format: nvfp4}
        constants: {<<: *decode, NATIVE: false}
        configs: {rows32: *rows32, rows128: *gfx950_rows128}
      - <<: *triton
        targets: [gfx950]
        constants: *decode
        configs: {rows32: *rows32, rows128: *gfx950_rows128}

  # Hopper's usual prefill, on the persistent schedule.
  fp4_indexer_persistent:
    targets: [sm90]
    args: *persistent_args
    axes: {fp4_format: [mxfp4, nvfp4]}
    builds:
      - toolchain: cute
        source: precast_kernels.fp4_indexer.impls.sm90_persistent:PersistentWgmma
        constants: {FORMAT: $fp4_format}
        configs:
          rows384:
            constants: {TILE_M: 384, CTAS_PER_SM: 1, CONSUMERS: 2, STAGES: 4, PRODUCER_REGISTERS: 88}
            hints: {start_cost: 1.5}
          rows128:
            constants: {TILE_M: 128, CTAS_PER_SM: 2, CONSUMERS: 1, STAGES: 3, PRODUCER_REGISTERS: 88}
            hints: {start_cost: 1.5, row_cost: 1.27}

  # Prefill with precision="fp8".
  fp4_indexer_fp8:
    targets: [sm90]
    args: *persistent_args
    axes: {fp4_format: [mxfp4]}
    builds:
      - toolchain: cute
        source: precast_kernels.fp4_indexer.impls.sm90_fp8:Fp8Indexer
        constants: {FORMAT: $fp4_format, CTAS_PER_SM: 1, STAGES: 6}
        configs:
          rows384:
            constants: {TILE_M: 384, CONSUMERS: 3, PRODUCER_REGISTERS: 80}
            hints: {start_cost: 2}
