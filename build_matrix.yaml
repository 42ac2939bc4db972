library: precast_kernels
version: 0.1.0
selftest: precast_kernels.selftest:cases
targets: [sm90, sm100, sm103, sm120, gfx950]

kernels:
  fp4_block_scales:
    args:
      scales:
        type: byte*
        shape: [planes, rows, groups]
        strides: [plane_stride, row_stride, group_stride]
      blocked: {type: byte*, align: 16, output: true}
      planes: i32
      rows: i32
      groups: i32
      plane_stride: i64
      row_stride: i64
      group_stride: i64
    builds:
      - toolchain: triton
        source: precast_kernels.fp4.rearrange_triton:block_scales
        constants: {TILES: 4}
        grid: cdiv(planes * cdiv(rows, 128) * cdiv(groups, 4), TILES)

  mxfp4_shuffle_weights:
    args:
      packed: {type: byte*, align: 16, shape: [rows, width]}
      shuffled: {type: byte*, align: 16, output: true}
      rows: {type: i32, host: true}
      width: {type: i32, multiple_of: 32}
    builds:
      - toolchain: triton
        source: precast_kernels.fp4.rearrange_triton:shuffle_weights
        constants: {BYTES: 256}
        grid: rows // 16 * cdiv(width, BYTES)

  mxfp4_shuffle_scales:
    args:
      scales: {type: byte*, shape: [rows, groups], strides: [row_stride, group_stride]}
      shuffled: {type: byte*, align: 16, output: true}
      rows: i32
      groups: i32
      row_stride: i64
      group_stride: i64
    builds:
      - toolchain: triton
        source: precast_kernels.fp4.rearrange_triton:shuffle_scales
        grid: cdiv(rows, 256) * cdiv(groups, 8)

  fp4_quantize:
    args:
      x: {type: $dtype*, align: 16}
      packed: {type: byte*, align: 16, output: true}
      scales: {type: byte*, output: true}
      global_scale_tensor: {type: f32*, optional: true}
      global_scale: f32
      groups: i64
    axes: {fp4_format: [mxfp4, nvfp4], dtype: [bf16, f16, f32]}
    builds:
      - &quantize
        when: {fp4_format: mxfp4}
        toolchain: cuda
        source: precast_kernels.fp4.convert:quantize<INPUT, SIZE>
        constants: {INPUT: $dtype, SIZE: 32}
        block: 256
        grid: cdiv(groups, 256)
      - <<: *quantize
        when: {fp4_format: nvfp4}
        constants: {INPUT: $dtype, SIZE: 16}

  fp4_dequantize:
    args:
      packed: {type: byte*, align: 16}
      scales: byte*
      out: {type: $dtype*, align: 16, output: true}
      words: i64
      group: i32
    axes: {dtype: [bf16, f16, f32, f64]}
    builds:
      - toolchain: cuda
        source: precast_kernels.fp4.convert:dequantize<OUTPUT>
        constants: {OUTPUT: $dtype}
        block: 256
        grid: cdiv(words, 256)

  # fp4_gemm/launch.py says what the arguments mean, and fp4_gemm/plan.py the constants.
  mxfp4_gemm_prequant:
    args: &gemm_args
      x: {type: byte*, align: 16}
      x_scales: byte*
      w: {type: byte*, align: 16}
      w_scales: byte*
      out: {type: $dtype*, output: true}
      partials: {type: f32*, output: true, optional: true}
      alpha_tensor: {type: f32*, optional: true}
      alpha: f32
      tokens: i32
      rows: i32
      depth: {type: i32, multiple_of: 64}
      planes: i32
      split: i32
      x_plane_stride: {type: i64, multiple_of: 16}
      xs_plane_stride: i64
      xs_row_stride: i64
      xs_group_stride: i64
      xs_blocked: i32
      w_plane_stride: {type: i64, multiple_of: 16}
      ws_plane_stride: i64
      ws_row_stride: i64
      ws_group_stride: i64
      ws_blocked: i32
      token_stride: i64
      row_stride: i64
    axes: {dtype: bf16}
    builds:
      - &gemm_cute
        targets: [sm90]
        toolchain: cute
        source: precast_kernels.fp4_gemm.product_cute:Product
        constants: &prequant_cute {FORMAT: mxfp4, FUSED: false}
        configs:
          8x32:
            constants:
              {TOKENS: 8, ROWS: 32, RESIDENT: 4, START_NS: 1650, STEP_NS: 85, warps: 4, stages: 2}
          16x32:
            constants:
              {TOKENS: 16, ROWS: 32, RESIDENT: 3, START_NS: 1650, STEP_NS: 105, warps: 4, stages: 2}
          16x32_split:
            constants:
              {TOKENS: 16, ROWS: 32, RESIDENT: 1, START_NS: 2000, STEP_NS: 113, warps: 8, stages: 2,
               CLUSTERED: true, MAX_SPLIT: 4, SPLIT_NS: 100}
          32x32:
            constants:
              {TOKENS: 32, ROWS: 32, RESIDENT: 2, START_NS: 2200, STEP_NS: 145, warps: 4, stages: 2}
          32x128:
            constants:
              {TOKENS: 32, ROWS: 128, START_NS: 1900, STEP_NS: 430, SPLIT_NS: 450,
               wideners: 4, stages: 4, buffers: 2,
               <<: &wide {RESIDENT: 1, CLUSTERED: true, MAX_SPLIT: 6}}
          64x128:
            constants:
              {TOKENS: 64, ROWS: 128, START_NS: 2400, STEP_NS: 520, SPLIT_NS: 750,
               wideners: 4, stages: 4, buffers: 2, <<: *wide}
          128x128:
            constants:
              {TOKENS: 128, ROWS: 128, START_NS: 3100, STEP_NS: 765, SPLIT_NS: 1550,
               wideners: 8, stages: 2, buffers: 2, registers: 136, <<: *wide}
      - &gemm_hip
        targets: [gfx950]
        toolchain: hip
        source: precast_kernels.fp4_gemm.product:product<INPUT, TOKENS, ROWS, WAVES>
        constants: {INPUT: u8, MAX_SPLIT: 4, RESIDENT: 2, START_NS: 2000}
        block: 64 * WAVES
        grid: &gemm_grid split * cdiv(tokens, TOKENS) * cdiv(rows, ROWS) * planes
        configs:
          16x16: {constants: {TOKENS: 16, ROWS: 16, WAVES: 1, STEP_NS: 110, RESIDENT: 8}}
          16x64: {constants: {TOKENS: 16, ROWS: 64, WAVES: 4, STEP_NS: 150}}
          16x128: {constants: {TOKENS: 16, ROWS: 128, WAVES: 4, STEP_NS: 220}}
          32x32: {constants: {TOKENS: 32, ROWS: 32, WAVES: 1, STEP_NS: 140, RESIDENT: 8}}
          32x128: {constants: {TOKENS: 32, ROWS: 128, WAVES: 4, STEP_NS: 300}}
          32x192: {constants: {TOKENS: 32, ROWS: 192, WAVES: 6, STEP_NS: 425}}
      - &gemm_triton
        toolchain: triton
        source: precast_kernels.fp4_gemm.product_triton:product
        constants: &prequant {FORMAT: mxfp4, FUSED: false, ROWS: 128, MAX_SPLIT: 8, START_NS: 3000}
        grid: *gemm_grid
        options: {num_warps: 8}
        configs:
          16x128: &gemm16 {constants: {TOKENS: 16, STEP: 256, RESIDENT: 2, STEP_NS: 175}}
          128x128: {constants: {TOKENS: 128, STEP: 128, RESIDENT: 1, STEP_NS: 300}}

  mxfp4_gemm:
    args:
      <<: *gemm_args
      x: {type: bf16*, align: 16}
      x_scales: {type: byte*, optional: true}
      w_scales: {type: byte*, align: 16}
    axes: {dtype: bf16}
    builds:
      - <<: *gemm_cute
        constants: {<<: *prequant_cute, FUSED: true}
        configs:
          8x32:
            constants:
              {TOKENS: 8, ROWS: 32, RESIDENT: 4, START_NS: 1350, STEP_NS: 137, warps: 4, stages: 2}
          8x32_split:
            constants:
              {TOKENS: 8, ROWS: 32, RESIDENT: 1, START_NS: 1850, STEP_NS: 134, warps: 16, stages: 2,
               CLUSTERED: true, MAX_SPLIT: 4, SPLIT_NS: 50}
          16x32:
            constants:
              {TOKENS: 16, ROWS: 32, RESIDENT: 3, START_NS: 1350, STEP_NS: 193, warps: 4, stages: 2}
          16x32_split:
            constants:
              {TOKENS: 16, ROWS: 32, RESIDENT: 1, START_NS: 2000, STEP_NS: 180, warps: 16, stages: 2,
               CLUSTERED: true, MAX_SPLIT: 4, SPLIT_NS: 50}
          32x128:
            constants:
              {TOKENS: 32, ROWS: 128, START_NS: 2100, STEP_NS: 515, SPLIT_NS: 400,
               wideners: 4, stages: 4, buffers: 2, <<: *wide}
          64x128:
            constants:
              {TOKENS: 64, ROWS: 128, START_NS: 2650, STEP_NS: 705, SPLIT_NS: 700,
               wideners: 8, stages: 3, buffers: 2, <<: *wide}
          64x192:
            constants:
              {TOKENS: 64, ROWS: 192, START_NS: 2900, STEP_NS: 860, SPLIT_NS: 1200,
               wideners: 4, stages: 2, buffers: 2, <<: *wide}
      - <<: *gemm_hip
        constants: {INPUT: bf16, MAX_SPLIT: 4, RESIDENT: 2, START_NS: 2000}
      - <<: *gemm_triton
        constants: {<<: *prequant, FUSED: true}
        configs:
          16x128: *gemm16
          64x128: {constants: {TOKENS: 64, STEP: 128, RESIDENT: 1, STEP_NS: 350}}

  nvfp4_gemm:
    args: *gemm_args
    axes: {dtype: [f16, bf16]}
    builds:
      - <<: *gemm_cute
        constants: {<<: *prequant_cute, FORMAT: nvfp4}
      - <<: *gemm_triton
        targets: [gfx950]
        constants: {<<: *prequant, FORMAT: nvfp4, NATIVE: false}
      - <<: *gemm_triton
        constants: {<<: *prequant, FORMAT: nvfp4}

  nvfp4_gemv:
    args: *gemm_args
    axes: {dtype: [f16, bf16]}
    exclude:
      - {target: gfx950, reason: it has no instruction that looks bytes up by nibbles}
    builds:
      - toolchain: cuda
        source: precast_kernels.fp4_gemm.vector:product<OUTPUT, ROWS, WARPS>
        constants: {OUTPUT: $dtype, TOKENS: 1, WARPS: 8, RESIDENT: 32, DEPTH_UNIT: 1024}
        # As many warps as make one wave of the grid.
        block: >-
          32 * min(max(RESIDENT * sm_count // max(tokens * cdiv(rows, ROWS) * planes, 1), 1),
                   cdiv(depth, DEPTH_UNIT), WARPS)
        grid: tokens * cdiv(rows, ROWS) * planes
        configs:
          1x4: {constants: {ROWS: 4, START_NS: 1700, STEP_NS: 10}}

  fp4_gemm_join:
    args:
      partials: {type: f32*, shape: [split, size]}
      out: {type: $dtype*, output: true}
      alpha_tensor: {type: f32*, optional: true}
      alpha: f32
      split: i32
      size: i64
    axes: {dtype: [f16, bf16]}
    exclude:
      - {target: sm90, reason: its products add their parts within a cluster}
    builds:
      - toolchain: triton
        source: precast_kernels.fp4_gemm.product_triton:join_parts
        constants: {BLOCK: 512}
        grid: cdiv(size, BLOCK)

  # ROWS, RESIDENT and START_COST are what fp4_indexer/plan.py knows of a config.
  fp4_indexer_prefill:
    args: &indexer_args
      q_fp4: {type: byte*, align: 16}
      k_fp4: {type: byte*, align: 16}
      q_scale: {type: byte*, align: 16}
      k_scale: {type: byte*, align: 16}
      scores: {type: f32*, output: true}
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
      query_tiles: i32
      span: i32
      tasks: i32
    axes: &indexer_axes
      fp4_format: [mxfp4, nvfp4]
      causal: [false, true]
      compact_schedule: [false, true]
    exclude:
      - causal: false
        compact_schedule: true
        reason: without a causal mask every task has work
    builds:
      - &indexer_cute
        targets: [sm90]
        toolchain: cute
        source: precast_kernels.fp4_indexer.scores_cute:BlockScores
        constants: &prefill
          {FORMAT: $fp4_format, CAUSAL: $causal, COMPACT: $compact_schedule, DECODE: false}
        configs:
          rows384:
            constants: {ROWS: 384, RESIDENT: 1, START_COST: 2, consumers: 2, stages: 4, producer: 88}
          rows128:
            constants: &hopper128
              {ROWS: 128, RESIDENT: 2, START_COST: 2, ROW_COST: 1.27,
               consumers: 1, stages: 3, producer: 80}
      - &indexer_triton
        targets: [sm100, sm103]
        toolchain: triton
        source: precast_kernels.fp4_indexer.scores_triton:block_scores
        constants: *prefill
        grid: tasks
        configs: &blackwell_tiles
          rows128: {constants: {ROWS: 128, RESIDENT: 2, START_COST: 8}, options: {num_warps: 4}}
      - <<: *indexer_triton
        targets: [gfx950]
        when: {fp4_format: nvfp4}
        constants: {<<: *prefill, NATIVE: false}
        configs: &prefill_tiles
          rows128: &rows128
            {constants: {ROWS: 128, RESIDENT: 2, START_COST: 4}, options: {num_warps: 8}}
      - <<: *indexer_triton
        targets: [sm120, gfx950]
        configs: *prefill_tiles

  fp4_indexer_decode:
    args: *indexer_args
    axes: *indexer_axes
    builds:
      - <<: *indexer_cute
        constants: &decode {<<: *prefill, DECODE: true}
        configs:
          rows16: {constants: {ROWS: 16, RESIDENT: 4, START_COST: 4, stages: 1}}
          rows32: {constants: {ROWS: 32, RESIDENT: 3, START_COST: 4, stages: 2}}
          rows64:
            constants: {ROWS: 64, RESIDENT: 2, START_COST: 3, consumers: 1, stages: 3, producer: 104}
          rows128: {constants: *hopper128}
      - <<: *indexer_triton
        constants: *decode
      - <<: *indexer_triton
        targets: [gfx950]
        when: {fp4_format: nvfp4}
        constants: {<<: *decode, NATIVE: false}
        configs: &decode_tiles
          rows32:
            constants: {ROWS: 32, RESIDENT: 3, START_COST: 4}
            options: {num_warps: 4, maxnreg: 168}
          rows128: *rows128
      - <<: *indexer_triton
        targets: [sm120, gfx950]
        constants: *decode
        configs: *decode_tiles

  sparse_topk:
    args:
      scores: f32*
      picks: {type: i32*, output: true}
      valid_i32: {type: i32*, optional: true}
      valid_i64: {type: i64*, optional: true}
      table: {type: i32*, optional: true}
      queries: i32
      heads: i32
      pages: i32
      query_stride: i64
      head_stride: i64
      page_stride: i64
      picks_query_stride: i64
      picks_head_stride: i64
      picks_stride: i64
      table_query_stride: i64
      table_head_stride: i64
      table_stride: i64
      topk: i32
      force_begin: i32
      force_end: i32
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_index.topk:sparse_topk
        constants: {THREADS: 256, ROWS: 16}
        block: THREADS
        grid: cdiv(queries, ROWS) * heads

  csr_number_rows:
    args:
      cu_seqlens_q: i32*
      cu_seqlens_k: i32*
      request_of: &written {type: i32*, output: true}
      shelves: {type: i32*, output: true, align: 8}
      row_table: *written
      row_names: &perhaps_written {type: i32*, output: true, optional: true}
      batch: i32
      queries: i32
      block_size: i32
      rows: i32
      table_size: i32
    builds:
      - &csr
        toolchain: cuda
        source: precast_kernels.sparse_index.requests:number_rows<THREADS>
        constants: {THREADS: 256}
        block: THREADS
        grid: min(cdiv(max(queries, 32 * rows), THREADS), 4 * sm_count)

  csr_count:
    args:
      <<: &picked_chunk
        <<: &chunk
          {source: i32*, heads: i32, entries: i32, span: i32, shift: i32, mask: u32, digits: i32}
        cu_seqlens_q: &perhaps {type: i32*, optional: true}
        cu_seqlens_k: *perhaps
        request_of: *perhaps
        shelves: {type: i32*, optional: true, align: 8}
        row_table: *perhaps
        block_size: i32
        rows: i32
        topk: i32
        topk_inverse: u32
        slot_bits: i32
      counts: *written
    builds:
      - <<: *csr
        source: precast_kernels.sparse_index.count:count_digits<THREADS>
        constants: {THREADS: 512}
        grid: heads * cdiv(entries, span)
        shared: 4 * (digits + digits // 32 + 1)

  csr_scan:
    args: {counts: *written, totals: *written, heads: i32, chunks: i32, digits: i32}
    axes: {many_chunks: [false, true]}
    builds:
      - &scan
        <<: *csr
        when: {many_chunks: false}
        source: precast_kernels.sparse_index.count:scan_chunks<THREADS, WIDTH>
        constants: {THREADS: 512, WIDTH: 16}
        grid: heads * cdiv(digits, WIDTH)
      - <<: *scan
        when: {many_chunks: true}
        constants: {THREADS: 1024, WIDTH: 4}

  csr_scatter:
    args:
      <<: *picked_chunk
      counts: i32*
      totals: i32*
      starts: *written
      source_values: *perhaps
      value_bits: i32
      is_last: i32
      prefetches: i32
      first_out: *written
      second_out: *perhaps_written
      split_counts: *perhaps_written
    axes: {several: [false, true]}
    builds:
      - &scatter
        <<: *csr
        targets: [sm90, gfx950]
        when: {several: false}
        source: precast_kernels.sparse_index.scatter:scatter<THREADS, ITEMS, DIGITS, RESIDENT, SEVERAL>
        constants: {SEVERAL: $several}
        grid: heads * cdiv(entries, span)
        shared: 16 + max(THREADS // 16 * (DIGITS * 33 // 32 + 32), 4 * THREADS * ITEMS)
        configs:  # digits x entries
          <<: &short_chunks
            512x4096: {constants: {DIGITS: 512, THREADS: 256, ITEMS: 16, RESIDENT: 4}}
            3072x8192: {constants: {DIGITS: 3072, THREADS: 256, ITEMS: 32, RESIDENT: 2}}
          1024x16384: {constants: {DIGITS: 1024, THREADS: 512, ITEMS: 32, RESIDENT: 2}}
          3072x24576: &longest_chunk {constants: {DIGITS: 3072, THREADS: 512, ITEMS: 48, RESIDENT: 1}}
      - <<: *scatter
        targets: [sm100, sm103]  # where 1024x16384 would spill
        configs:
          <<: *short_chunks
          1024x12288: &middle_chunk {constants: {DIGITS: 1024, THREADS: 512, ITEMS: 24, RESIDENT: 2}}
          3072x24576: *longest_chunk
      - <<: *scatter
        targets: [sm120]  # which also has less shared memory
        configs: {<<: *short_chunks, 1024x12288: *middle_chunk}
      - <<: *scatter
        targets: [sm90, sm100, sm103, sm120, gfx950]
        when: {several: true}
        shared: 16 + 8 * THREADS * ITEMS
        configs:
          1024x8192: {constants: {DIGITS: 1024, THREADS: 256, ITEMS: 32, RESIDENT: 3}}

  csr_refine_starts:
    args:
      <<: *chunk
      counts: i32*
      digit_starts: i32*
      low_starts: i32*
      lows: i32
      starts: *written
      size: i32
    builds:
      - <<: *csr
        source: precast_kernels.sparse_index.count:refine_starts<THREADS>
        grid: heads * lows
        shared: 4 * (digits + digits // 32 + 1)

  csr_list_work:
    args:
      row_ptr: i32*
      row_names: *perhaps
      metadata: {type: i32*, output: true, align: 8}
      work_count: *written
      heads: i32
      rows: i32
      target: i32
    builds:
      - <<: *csr
        source: precast_kernels.sparse_index.schedule:list_work<THREADS>
        constants: {THREADS: 512}
        grid: min(cdiv(heads * rows, THREADS), 64)

  # Sol-Attn's strides are in bytes. `alignment` divides them all, and the addresses of Q, K and V.
  sol_summaries:
    args:
      k: &tokens {type: bf16*, align: $alignment}
      v: *tokens
      key_means: &results {type: bf16*, align: 16, output: true}
      value_sums: *results
      batch: {type: i32, host: true}
      keys: i32
      heads_k: i32
      k_item: &stride {type: i64, multiple_of: $alignment}
      k_token: *stride
      k_head: *stride
      v_item: *stride
      v_token: *stride
      v_head: *stride
    axes: &alignments {alignment: [16, 2]}
    builds:
      - toolchain: triton
        source: precast_kernels.sol.prepare_triton:summarize
        options: {num_warps: 8}
        grid: batch * cdiv(keys, 64) * heads_k

  sol_moments:
    args:
      key_means: {type: bf16*, align: 16, shape: [batch, blocks, heads_k, 128]}
      moments: {type: f32*, align: 16, output: true}
      batch: {type: i32, host: true}
      blocks: i32
      heads_k: i32
    builds:
      - toolchain: triton
        source: precast_kernels.sol.prepare_triton:find_moments
        options: {num_warps: 8}
        grid: batch * heads_k

  sol_thresholds:
    args:
      q: *tokens
      key_means: &summaries {type: bf16*, align: 16}
      moments: {type: f32*, align: 16}
      thresholds: {type: f32*, output: true}
      batch: {type: i32, host: true}
      queries: i32
      blocks: i32
      heads: i32
      heads_k: i32
      q_item: *stride
      q_token: *stride
      q_head: *stride
      factor: f32
      tau: f32
    axes: {<<: *alignments, thresh_type: [diag, exact]}
    builds:
      - &thresholds
        when: {thresh_type: diag}
        toolchain: triton
        source: precast_kernels.sol.prepare_triton:find_thresholds
        constants: {TYPE: diag, BLOCKS: 1}
        # With fused multiply-adds, the lanes of a reduction would each round its sum differently.
        options: {enable_fp_fusion: false}
        grid: batch * cdiv(queries, 64 * BLOCKS) * heads
      - <<: *thresholds
        when: {thresh_type: exact}
        constants: {TYPE: exact, BLOCKS: 16}
        options: {enable_fp_fusion: false, num_warps: 8}

  sol_attention:
    args:
      q: *tokens
      k: *tokens
      v: *tokens
      key_means: *summaries
      value_sums: *summaries
      thresholds: f32*
      out: *results
      lse: {type: f32*, output: true, optional: true}
      routes: {type: i32*, align: 8, output: true, optional: true}
      batch: i32
      queries: i32
      keys: i32
      heads: i32
      heads_k: i32
      q_item: *stride
      q_token: *stride
      q_head: *stride
      k_item: *stride
      k_token: *stride
      k_head: *stride
      v_item: *stride
      v_token: *stride
      v_head: *stride
      factor: f32
      first_block: i32
      sink_begin: i32
      sink_end: i32
    axes: *alignments
    builds:
      - &attention_cute
        targets: [sm90]
        when: {alignment: 16}
        toolchain: cute
        source: precast_kernels.sol.attention_cute:Attention
        constants: {mma: warpgroup, teams: 3, slots: 7, resident: 1}
      - <<: *attention_cute
        targets: [sm120]
        constants: {mma: warp, teams: 1, slots: 1, resident: 2}
      - &attention_triton
        targets: [gfx950]
        toolchain: triton
        source: precast_kernels.sol.attention_triton:attend
        options: {num_warps: 4, num_stages: 1}
        grid: batch * heads * cdiv(queries, 64)
      - <<: *attention_triton
        targets: [sm90, sm100, sm103, sm120]
        options: {num_warps: 8, num_stages: 2}
