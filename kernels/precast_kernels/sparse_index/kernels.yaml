# Top-k, and then the reverse index's kernels in the order in which they run. Each is one CUDA
# source for every target.

x-shared:
  # What each kernel of a radix pass reads: every head's entries, in chunks of `chunk_size`. An
  # entry's digit is `entry >> shift & mask`, and is below `digits`.
  pass_args: &pass_args
    source: i32*  # [heads, queries, topk] in the first pass, and [heads, entries] after it
    heads: i32
    entries: i32
    chunk_size: i32
    shift: i32
    mask: u32
    digits: i32
  # What turns a top-k index into a row. Only the first pass gets the tensors, and one request needs
  # just the first two.
  row_args: &row_args
    cu_seqlens_q: {type: i32*, optional: true}
    cu_seqlens_k: {type: i32*, optional: true}
    request_of: {type: i32*, optional: true}
    row_table_spans: {type: i32*, optional: true, align: 8}
    row_table: {type: i32*, optional: true}
    kv_block_size: i32
    rows: i32
    topk: i32
    topk_inverse: u32
    slot_bits: i32
  counts: &counts {type: i32*, shape: [heads, chunks, digits]}
  totals: &totals {type: i32*, shape: [heads, digits]}
  histogram_bytes: &histogram_bytes 4 * (digits + digits // 32 + 1)
  scatter: &scatter
    toolchain: cuda
    source: precast_kernels.sparse_index.impls.scatter:scatter<THREADS, ITEMS, DIGITS, CTAS_PER_SM, MULTI_PASS>
    constants: {MULTI_PASS: $multi_pass}
    block: THREADS
    grid: heads * chunks
    shared: 16 + max(THREADS // 16 * (DIGITS * 33 // 32 + 32), 4 * THREADS * ITEMS)
  # Named digits x entries of a chunk. CTAS_PER_SM is the launch bound, which only caps the
  # registers: the planner works out from the record how many really fit.
  scatter_configs:
    - &512x4096   {constants: {DIGITS: 512,  THREADS: 256, ITEMS: 16, CTAS_PER_SM: 4}}
    - &1024x8192  {constants: {DIGITS: 1024, THREADS: 256, ITEMS: 32, CTAS_PER_SM: 3}}
    - &3072x8192  {constants: {DIGITS: 3072, THREADS: 256, ITEMS: 32, CTAS_PER_SM: 2}}
    - &1024x12288 {constants: {DIGITS: 1024, THREADS: 512, ITEMS: 24, CTAS_PER_SM: 2}}
    - &1024x16384 {constants: {DIGITS: 1024, THREADS: 512, ITEMS: 32, CTAS_PER_SM: 2}}
    - &3072x24576 {constants: {DIGITS: 3072, THREADS: 512, ITEMS: 48, CTAS_PER_SM: 1}}

kernels:
  sparse_topk:
    args:
      scores: {type: f32*, shape: [queries, heads, pages], strides: [stride_sq, stride_sh, stride_sp]}
      topk_indices:
        type: i32*
        output: true
        shape: [queries, heads, topk]
        strides: [stride_iq, stride_ih, stride_ik]
      valid_pages_i32: {type: i32*, optional: true, shape: [queries]}
      valid_pages_i64: {type: i64*, optional: true, shape: [queries]}
      block_table:
        type: i32*
        optional: true
        shape: [queries, heads, pages]
        strides: [stride_tq, stride_th, stride_tp]
      queries: i32
      heads: i32
      pages: i32
      stride_sq: i64
      stride_sh: i64
      stride_sp: i64
      stride_iq: i64
      stride_ih: i64
      stride_ik: i64
      stride_tq: i64
      stride_th: i64
      stride_tp: i64
      topk: i32
      force_begin: i32
      force_end: i32
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_index.impls.topk:sparse_topk
        constants: {THREADS: 256, TILE_Q: 16}
        block: THREADS
        grid: cdiv(queries, TILE_Q) * heads

  csr_number_rows:
    args:
      cu_seqlens_q: i32*
      cu_seqlens_k: i32*
      request_of: {type: i32*, output: true, shape: [queries]}
      row_table_spans: {type: i32*, output: true, align: 8}
      row_table: {type: i32*, output: true, shape: [table_size]}
      row_coords: {type: i32*, output: true, optional: true, align: 8}
      batch: i32
      queries: i32
      kv_block_size: i32
      rows: i32
      table_size: i32
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_index.impls.number_rows:number_rows<THREADS>
        constants: {THREADS: 256}
        block: THREADS
        grid: min(cdiv(max(queries, 32 * rows), THREADS), 4 * sm_count)

  csr_count:
    args:
      <<: [*pass_args, *row_args]
      counts: {<<: *counts, output: true}
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_index.impls.count:count_digits<THREADS>
        constants: {THREADS: 512}
        block: THREADS
        grid: heads * chunks
        shared: *histogram_bytes

  csr_scan:
    args:
      counts: {<<: *counts, output: true}
      totals: {<<: *totals, output: true}
      heads: i32
      chunks: i32
      digits: i32
    axes: {many_chunks: [false, true]}
    builds:
      - when: {many_chunks: false}
        toolchain: cuda
        source: precast_kernels.sparse_index.impls.count:scan_chunks<THREADS, WIDTH>
        constants: {THREADS: 512, WIDTH: 16}
        block: THREADS
        grid: heads * cdiv(digits, WIDTH)
      - when: {many_chunks: true}
        toolchain: cuda
        source: precast_kernels.sparse_index.impls.count:scan_chunks<THREADS, WIDTH>
        constants: {THREADS: 1024, WIDTH: 4}
        block: THREADS
        grid: heads * cdiv(digits, WIDTH)

  csr_scatter:
    args:
      <<: [*pass_args, *row_args]
      counts: *counts
      totals: *totals
      starts: {type: i32*, output: true}
      source_values: {type: i32*, optional: true, shape: [heads, entries]}
      value_bits: i32
      is_last: i32
      prefetches: i32
      primary_out: {type: i32*, output: true, shape: [heads, entries]}
      secondary_out: {type: i32*, output: true, optional: true, shape: [heads, entries]}
      split_counts: {type: i32*, output: true, optional: true}
    axes: {multi_pass: [false, true]}
    builds:
      - <<: *scatter
        when: {multi_pass: true}
        shared: 16 + 8 * THREADS * ITEMS
        configs:
          1024x8192: *1024x8192
      - <<: *scatter
        targets: [sm90, gfx950]
        configs:
          512x4096: *512x4096
          3072x8192: *3072x8192
          1024x16384: *1024x16384
          3072x24576: *3072x24576
      - <<: *scatter
        targets: [sm100, sm103]  # where 1024x16384 would spill
        configs:
          512x4096: *512x4096
          3072x8192: *3072x8192
          1024x12288: *1024x12288
          3072x24576: *3072x24576
      - <<: *scatter
        targets: [sm120]  # which also has less shared memory
        configs:
          512x4096: *512x4096
          3072x8192: *3072x8192
          1024x12288: *1024x12288

  csr_refine_starts:
    args:
      <<: *pass_args
      counts: *counts
      digit_starts: i32*
      low_starts: i32*
      low_values: i32
      starts: {type: i32*, output: true}
      refined_values: i32
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_index.impls.count:refine_starts<THREADS>
        constants: {THREADS: 256}
        block: THREADS
        grid: heads * low_values
        shared: *histogram_bytes

  csr_list_work:
    args:
      row_ptr: i32*
      row_coords: {type: i32*, optional: true, align: 8}
      metadata: {type: i32*, output: true, align: 8, shape: [capacity, 6]}
      work_count: {type: i32*, output: true}
      heads: i32
      rows: i32
      item_queries: i32
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_index.impls.schedule:list_work<THREADS>
        constants: {THREADS: 512}
        block: THREADS
        grid:
          - min(cdiv(heads * rows, THREADS), 64)
          - min(capacity // max(heads * rows, THREADS) + 1, 32)
