# Sparse attention. A decode runs `sparse_attn_decode`, and merges its splits. A prefill routes each
# pick to `sparse_attn_by_query` or `sparse_attn_by_key`, and merges what the two give.
#
# All of them agree on these things:
# - `heads_q // heads_k` is the group size G. Row r of a tile is head r % G of its query r // G.
# - A block of keys is `k[page, head, first_token : first_token + 128]`. A paged cache has 128
#   `tokens`, and a flat one has one page, whose last block may reach past its end.
# - A logit is `q·k * softmax_scale_log2 * k_scale[0]` in base 2, and a result is multiplied by
#   `out_scale * v_scale[0]`. A null pointer counts as 1.
# - A partial result is normalised and scaled as a final one is, and its LSE is natural too. A row
#   that sees no key is 0, with an LSE of -inf.
#
# The hints are for plan.py, and all are optional:
# - `max_splits`, and `merges_splits` for a decode kernel that merges them in a cluster.
# - `min_share`: how many of a tile's rows must want a block for it to be cheaper by query.
# - `item_tiles`: the most tiles of TILE_M rows in a work item.

x-shared:
  q: &q
    {type: bf16*, align: 16, shape: [queries, heads_q, 128], strides: [stride_qt, stride_qh, 1]}
  k: &k
    type: $kv_dtype*
    align: 16
    shape: [pages, heads_k, tokens, 128]
    strides: [stride_kp, stride_kh, stride_kt, 1]
  v: &v
    type: $kv_dtype*
    align: 16
    shape: [pages, heads_k, tokens, 128]
    strides: [stride_vp, stride_vh, stride_vt, 1]
  out: &out
    type: bf16*
    align: 16
    output: true
    shape: [queries, heads_q, 128]
    strides: [stride_ot, stride_oh, 1]
  lse: &lse
    {type: f32*, output: true, optional: true, shape: [queries, heads_q], strides: [stride_lt, 1]}
  partial_out: &partial_out {type: bf16*, align: 16, shape: [queries, slots, heads_q, 128]}
  partial_lse: &partial_lse {type: f32*, shape: [queries, slots, heads_q]}
  topk_indices: &topk_indices
    {type: i32*, shape: [queries, heads_k, topk], strides: [stride_it, stride_ih, stride_ik]}
  block_table: &block_table
    {type: i32*, shape: [batch, max_pages], strides: [stride_bb, stride_bp]}
  # A tile is [first query, queries, blocks, whole blocks, position, keys, 0, 0]. Its query i sees
  # the keys up to `min(position + i, keys - 1)`. The first `whole blocks` of its blocks end within
  # that for every query, and at most two follow. A tile of no queries is skipped.
  tiles: &tiles {type: i32*, align: 16, shape: [heads_k, tile_count, 8]}
  # A tile's block is [page, first token, position of its first key, a bit for each query that
  # picked it].
  tile_blocks: &tile_blocks {type: i32*, align: 16, shape: [heads_k, tile_count, max_blocks, 4]}
  scales: &scales
    softmax_scale_log2: f32
    out_scale: f32
    k_scale: {type: f32*, optional: true}
    v_scale: {type: f32*, optional: true}
  stride: &stride {type: i64, multiple_of: 8}
  qkv_sizes: &qkv_sizes
    heads_q: i32
    heads_k: i32
    tokens: i32
    stride_qt: *stride
    stride_qh: *stride
    stride_kp: *stride
    stride_kh: *stride
    stride_kt: *stride
    stride_vp: *stride
    stride_vh: *stride
    stride_vt: *stride
  out_strides: &out_strides {stride_ot: *stride, stride_oh: *stride, stride_lt: i64}
  pick_sizes: &pick_sizes
    topk: i32
    max_pages: i32
    stride_it: i64
    stride_ih: i64
    stride_ik: i64
    stride_bb: i64
    stride_bp: i64
  by_tma: &by_tma {k: [1, 1, TILE_N, 128], v: [1, 1, TILE_N, 128]}
  decode_cute: &decode_cute
    targets: [sm90]
    toolchain: cute
    source: precast_kernels.sparse_attn.impls.sm90_cute.decode:Decode
    hints: {max_splits: 16, merges_splits: true}
  decode_triton: &decode_triton
    toolchain: triton
    source: precast_kernels.sparse_attn.impls.decode_triton:decode
    grid: queries * heads_k * slots
  by_query_triton: &by_query_triton
    toolchain: triton
    source: precast_kernels.sparse_attn.impls.prefill_triton:by_query
    grid: heads_k * tile_count
  by_key_triton: &by_key_triton
    toolchain: triton
    source: precast_kernels.sparse_attn.impls.prefill_triton:by_key
    grid: min(work_capacity, 16 * sm_count)

kernels:
  # One query and KV head at a time, straight from the picks of a paged cache. Split s takes
  # `cdiv(topk, slots)` of them. With no partials given, the kernel writes `out` and `lse` itself.
  # A pick is dropped if it, or its entry of the table, is out of range.
  sparse_attn_decode:
    args:
      q: *q
      k: *k
      v: *v
      topk_indices: *topk_indices
      cu_seqlens_q: i32*
      seq_lens: {type: i32*, shape: [batch]}
      block_table: *block_table
      out: *out
      lse: *lse
      partial_out: {type: bf16*, align: 16, output: true, optional: true}
      partial_lse: {type: f32*, output: true, optional: true}
      slots: i32
      causal: i32
      batch: i32
      pages: i32
      <<: [*scales, *qkv_sizes, *out_strides, *pick_sizes]
    axes: {kv_dtype: [bf16, f8e4m3]}
    builds:
      - <<: *decode_cute
        when: {kv_dtype: bf16}
        constants: {KV_DTYPE: $kv_dtype, WARPS: 4, TILE_N: 64, STAGES: 3, CTAS_PER_SM: 2}
      - <<: *decode_cute
        when: {kv_dtype: f8e4m3}
        constants: {KV_DTYPE: $kv_dtype, WARPS: 4, TILE_N: 64, STAGES: 6, CTAS_PER_SM: 2}
      - <<: *decode_triton
        targets: [gfx950]
        constants: {TILE_N: 64}
        options: {num_warps: 4, num_stages: 2, matrix_instr_nonkdim: 16}
      - <<: *decode_triton
        targets: [sm120]
        constants: {TILE_N: 64}
        options: {num_warps: 4, num_stages: 2}
        descriptors: *by_tma
      - <<: *decode_triton
        constants: {TILE_N: 64}
        options: {num_warps: 4, num_stages: 3}
        descriptors: *by_tma

  # Each tile of neighbouring queries attends to its list of blocks, and writes `out` and `lse`.
  sparse_attn_by_query:
    args:
      q: *q
      k: *k
      v: *v
      tiles: *tiles
      tile_blocks: *tile_blocks
      out: *out
      lse: *lse
      tile_count: i32
      max_blocks: i32
      sms: i32  # the GPU's SMs, for a persistent CuTe kernel
      <<: [*scales, *qkv_sizes, *out_strides]
    axes: {kv_dtype: [bf16, f8e4m3]}
    builds:
      - targets: [sm90]
        toolchain: cute
        source: precast_kernels.sparse_attn.impls.sm90_cute.by_query:ByQuery
        constants: {KV_DTYPE: $kv_dtype, TILE_M: 192, TILE_N: 64, STAGES: 5}
        hints: {min_share: 0.4}
      - <<: *by_query_triton
        targets: [gfx950]
        constants: {TILE_M: 128, TILE_N: 64}
        options: {num_warps: 4, num_stages: 2, matrix_instr_nonkdim: 16}
      - <<: *by_query_triton
        targets: [sm120]
        constants: {TILE_M: 128, TILE_N: 64}
        options: {num_warps: 8, num_stages: 2}
        descriptors: *by_tma
      - <<: *by_query_triton
        constants: {TILE_M: 128, TILE_N: 64}
        options: {num_warps: 8, num_stages: 3}
        descriptors: *by_tma

  # Each of the first `work_count[0]` items is [head, row, start, count, page, first token]. Its
  # block, which needs no mask, serves `count` entries from `row_ptr[head, row] + start` on. An entry
  # is `query + (slot << 24)`.
  sparse_attn_by_key:
    args:
      q: *q
      k: *k
      v: *v
      row_ptr: {type: i32*, shape: [heads_k, row_bounds]}
      entries: {type: i32*, shape: [heads_k, max_entries]}
      work_items: {type: i32*, align: 8, shape: [work_capacity, 6]}
      work_count: i32*
      partial_out: {<<: *partial_out, output: true}
      partial_lse: {<<: *partial_lse, output: true}
      row_bounds: i32
      max_entries: i32
      slots: i32
      sms: i32
      <<: [*scales, *qkv_sizes]
    axes: {kv_dtype: [bf16, f8e4m3]}
    builds:
      - targets: [sm90]
        toolchain: cute
        source: precast_kernels.sparse_attn.impls.sm90_cute.by_key:ByKey
        constants: {KV_DTYPE: $kv_dtype, TILE_M: 64, CONSUMERS: 3, STAGES: 2}
        hints: {item_tiles: 1}
      - <<: *by_key_triton
        targets: [gfx950]
        constants: {TILE_M: 64}
        options: {num_warps: 4, num_stages: 2, matrix_instr_nonkdim: 16}
      - <<: *by_key_triton
        targets: [sm120]
        constants: {TILE_M: 64, TILE_N: 128}
        options: {num_warps: 8, num_stages: 2}
        descriptors: *by_tma
      - <<: *by_key_triton
        constants: {TILE_M: 128, TILE_N: 128}
        options: {num_warps: 8, num_stages: 3}
        descriptors: *by_tma

  sparse_attn_route:
    args:
      topk_indices: *topk_indices
      cu_seqlens_q: i32*
      seq_lens: {type: i32*, optional: true}
      cu_seqlens_k: {type: i32*, optional: true}
      block_table: {<<: *block_table, optional: true, shape: [table_rows, max_pages]}
      tiles: {<<: *tiles, output: true}
      tile_blocks: {<<: *tile_blocks, output: true}
      deferred: {type: i32*, output: true, optional: true, shape: [heads_k, queries, topk]}
      row_coords: {type: i32*, output: true, optional: true, align: 8, shape: [rows, 2]}
      sort_bounds: {type: i32*, output: true, optional: true, align: 16, shape: [2, 2]}
      batch: i32
      first_query: i32
      pages: i32
      tokens: i32
      rows: i32
      causal: i32
      tile_queries: i32
      min_sharers: i32
      queries: i32
      topk: i32
      max_pages: i32
      tile_count: i32
      max_blocks: i32
      stride_it: i64
      stride_ih: i64
      stride_ik: i64
      stride_bb: i64
      stride_bp: i64
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_attn.impls.route:route<THREADS>
        constants: {THREADS: 128}
        block: THREADS
        grid: heads_k * tile_count

  sparse_attn_merge:
    args:
      partial_out: *partial_out
      partial_lse: *partial_lse
      counts: {type: i32*, optional: true, shape: [queries, heads_k], strides: [stride_ct, 1]}
      out: *out
      lse: *lse
      group_size: i32
      queries: i32
      slots: i32
      heads_q: i32
      stride_ct: i64
      stride_ot: *stride
      stride_oh: *stride
      stride_lt: i64
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_attn.impls.merge:merge<THREADS, BATCH>
        constants: {THREADS: 128, BATCH: 8}
        block: THREADS
        grid: cdiv(queries * heads_q, THREADS // 16)

  sparse_attn_list_picks:
    args:
      row_ptr: i32*
      q_indices: {type: i32*, shape: [heads_k, max_entries]}
      row_coords: {type: i32*, align: 8, shape: [rows, 2]}
      cu_seqlens_q: i32*
      picks: {type: i32*, output: true, shape: [queries, heads_k, words]}
      batch: i32
      first_query: i32
      queries: i32
      heads_k: i32
      words: i32
      rows: i32
      max_entries: i32
    builds:
      - toolchain: cuda
        source: precast_kernels.sparse_attn.impls.list_picks:list_picks<THREADS>
        constants: {THREADS: 256}
        block: THREADS
        grid: heads_k * rows
