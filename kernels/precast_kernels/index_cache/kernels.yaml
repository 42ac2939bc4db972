# The index cache's two kernels. The hints are those of the indexer, in build_matrix.yaml.

x-shared:
  vector_stride: &vector_stride {type: i64, multiple_of: 8}
  cache_stride: &cache_stride {type: i64, multiple_of: 16}
  append: &append
    toolchain: cuda
    source: precast_kernels.index_cache.impls.append:append<GROUP>
    block: 128
    grid: cdiv(tokens * heads, GROUP)  # a row takes 128 / GROUP threads
  mma: &mma precast_kernels.index_cache.impls.sm90:MmaCacheIndexer
  triton: &triton
    toolchain: triton
    source: precast_kernels.index_cache.impls.dot_triton:block_scores
    constants: {FORMAT: $fp4_format}
    grid: ctas
  rows16: &rows16
    constants: {TILE_M: 16}
    options: {num_warps: 4}
    hints: {start_cost: 2, row_cost: 4}
  rows128: &rows128
    constants: {TILE_M: 128}
    options: {num_warps: 4}
    hints: {start_cost: 2}

kernels:
  index_cache_append:
    args:
      k: {type: bf16*, align: 16, shape: [tokens, heads, 128], strides: [stride_kt, stride_kh, 1]}
      cache: {type: byte*, align: 16, output: true}
      slots_i32: {type: i32*, optional: true, shape: [tokens]}
      slots_i64: {type: i64*, optional: true, shape: [tokens]}
      tokens: i32
      heads: i32
      pool_pages: i32
      stride_kt: *vector_stride
      stride_kh: *vector_stride
      stride_cp: *cache_stride
      stride_ch: *cache_stride
    axes: {fp4_format: [mxfp4, nvfp4]}
    builds:
      - {<<: *append, when: {fp4_format: mxfp4}, constants: {GROUP: 32}}
      - {<<: *append, when: {fp4_format: nvfp4}, constants: {GROUP: 16}}

  index_block_scores:
    args:
      q: {type: bf16*, align: 16, shape: [total_q, heads_q, 128], strides: [stride_qt, stride_qh, 1]}
      codes:  # a view of `cache`, which gives its sizes and which TMA can describe
        type: byte*
        align: 16
        shape: [pool_pages, heads_k, 128, 64]
        strides: [stride_cp, stride_ch, 64, 1]
      cache: {type: byte*, align: 16}
      scores:
        type: f32*
        output: true
        shape: [heads_q, max_pages, total_q]
        strides: [stride_sh, stride_sp, stride_st]
      cu_seqlens_q: i32*
      seq_lens: {type: i32*, shape: [batch]}
      block_table: {type: i32*, shape: [batch, table_pages], strides: [stride_tb, 1]}
      batch: i32
      total_q: i32
      heads_q: i32
      heads_k: i32
      max_pages: i32
      table_pages: i32
      stride_qt: *vector_stride
      stride_qh: *vector_stride
      stride_cp: *cache_stride
      stride_ch: *cache_stride
      stride_sh: i64
      stride_sp: i64
      stride_st: i64
      stride_tb: i64
      causal: i32
      tile_queries: i32
      tile_heads: i32
      start_cost: i32
      fill_tokens: i32
      ctas: i32
    axes: {fp4_format: [mxfp4, nvfp4]}
    builds:
      - targets: [sm90]
        toolchain: cute
        source: precast_kernels.index_cache.impls.sm90:WgmmaCacheIndexer
        constants: {FORMAT: $fp4_format}
        configs:
          rows16:
            source: *mma
            constants: {TILE_M: 16, CTAS_PER_SM: 4, STAGES: 1}
            hints: {start_cost: 1, row_cost: 5}
          rows32:
            source: *mma
            constants: {TILE_M: 32, CTAS_PER_SM: 3, STAGES: 2}
            hints: {start_cost: 1, row_cost: 3.6}
          rows64:
            constants: {TILE_M: 64, CTAS_PER_SM: 2, CONSUMERS: 1, STAGES: 3, PRODUCER_REGISTERS: 104}
            hints: {start_cost: 2, row_cost: 2}
          rows128:
            constants: {TILE_M: 128, CTAS_PER_SM: 2, CONSUMERS: 1, STAGES: 3, PRODUCER_REGISTERS: 88}
            hints: {start_cost: 1.5, row_cost: 1.27}
          rows384:
            constants: {TILE_M: 384, CTAS_PER_SM: 1, CONSUMERS: 2, STAGES: 4, PRODUCER_REGISTERS: 88}
            hints: {start_cost: 1.5}
      - <<: *triton
        targets: [sm100, sm103]
        descriptors: {codes: [1, 1, 128, 64]}
        configs: {rows16: *rows16, rows128: *rows128}
      - <<: *triton
        targets: [sm120]
        configs: {rows16: *rows16, rows128: {<<: *rows128, options: {num_warps: 8}}}
      - <<: *triton
        targets: [gfx950]
        configs: {rows16: *rows16, rows128: *rows128}
