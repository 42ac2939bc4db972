# Sol-Attn's four kernels, in the order in which they run. The axis `alignment` is a number of bytes
# that divides the addresses and the strides of Q, K and V.
#
# A batch with `kv_lens` runs `sol_bounds`, and then the four whose names end in `_padded`.

x-shared:
  q: &q
    type: bf16*
    align: $alignment
    shape: [batch, seqlen_q, heads_q, 128]
    strides: [stride_qb, stride_qs, stride_qh, 1]
  k: &k
    type: bf16*
    align: $alignment
    shape: [batch, seqlen_k, heads_k, 128]
    strides: [stride_kb, stride_ks, stride_kh, 1]
  v: &v
    type: bf16*
    align: $alignment
    shape: [batch, seqlen_k, heads_k, 128]
    strides: [stride_vb, stride_vs, stride_vh, 1]
  stride: &stride {type: i64, multiple_of: $alignment // 2}
  summaries: &summaries {type: bf16*, align: 16, shape: [batch, k_blocks, heads_k, 128]}
  moments: &moments {type: f32*, align: 16, shape: [batch, heads_k, 2, 128]}
  thresholds: &thresholds {type: f32*, shape: [batch, q_blocks, heads_q]}
  # Persistent CTAs count the work tiles that they claim. `sol_moments` sets it to zero for them.
  tiles_claimed: &tiles_claimed {type: i32*, output: true, shape: [1]}
  bounds: &bounds {type: i32*, shape: [batch, 4]}
  tile: &tile [1, 64, 1, 128]
  by_tma: &by_tma {q: *tile, k: *tile, v: *tile, key_means: *tile, value_sums: *tile}
  thresholds_triton: &thresholds_triton
    toolchain: triton
    source: precast_kernels.sol.impls.prepare_triton:find_thresholds
    grid: batch * cdiv(q_blocks, Q_BLOCKS) * heads_q
  attention_triton: &attention_triton
    toolchain: triton
    source: precast_kernels.sol.impls.attention_triton:attend
    grid: batch * heads_q * q_blocks
  attention_sm90: &attention_sm90
    targets: [sm90]
    toolchain: cute
    source: precast_kernels.sol.impls.tma_cute.kernel:WgmmaSolAttention
    constants: {CONSUMERS: 3, STAGES: 7, CTAS_PER_SM: 1}
  attention_sm120: &attention_sm120
    targets: [sm120]
    toolchain: cute
    source: precast_kernels.sol.impls.tma_cute.kernel:WarpMmaSolAttention
    constants: {CONSUMERS: 1, STAGES: 1, CTAS_PER_SM: 2}

kernels:
  sol_summaries:
    args: &summaries_args
      k: *k
      v: *v
      key_means: {<<: *summaries, output: true}
      value_sums: {<<: *summaries, output: true}
      seqlen_k: i32
      heads_k: i32
      stride_kb: *stride
      stride_ks: *stride
      stride_kh: *stride
      stride_vb: *stride
      stride_vs: *stride
      stride_vh: *stride
    axes: {alignment: [16, 2]}
    builds: &summaries_builds
      - toolchain: triton
        source: precast_kernels.sol.impls.prepare_triton:summarize
        options: {num_warps: 8}
        grid: batch * k_blocks * heads_k

  sol_moments:
    args: &moments_args
      key_means: *summaries
      moments: {<<: *moments, output: true}
      tiles_claimed: *tiles_claimed
      k_blocks: i32
      heads_k: i32
    builds: &moments_builds
      - toolchain: triton
        source: precast_kernels.sol.impls.prepare_triton:find_moments
        options: {num_warps: 8}
        grid: batch * heads_k

  sol_thresholds:
    args: &thresholds_args
      q: *q
      key_means: *summaries
      moments: *moments
      thresholds: {<<: *thresholds, output: true}
      seqlen_q: i32
      k_blocks: i32
      heads_q: i32
      heads_k: i32
      stride_qb: *stride
      stride_qs: *stride
      stride_qh: *stride
      softmax_scale_log2: f32
      tau: f32
    axes: {alignment: [16, 2], thresh_type: [diag, exact]}
    # With fused multiply-adds, the lanes of a reduction would each round its sum differently.
    builds: &thresholds_builds
      - <<: *thresholds_triton
        when: {thresh_type: diag}
        constants: {THRESH_TYPE: diag, Q_BLOCKS: 1}
        options: {enable_fp_fusion: false}
      - <<: *thresholds_triton
        when: {thresh_type: exact}
        constants: {THRESH_TYPE: exact, Q_BLOCKS: 16}
        options: {enable_fp_fusion: false, num_warps: 8}

  sol_attention:
    args: &attention_args
      q: *q
      k: *k
      v: *v
      key_means: *summaries
      value_sums: *summaries
      thresholds: *thresholds
      out: {type: bf16*, align: 16, output: true, shape: [batch, seqlen_q, heads_q, 128]}
      lse: {type: f32*, output: true, optional: true, shape: [batch, seqlen_q, heads_q]}
      routes:
        {type: i32*, align: 8, output: true, optional: true,
         shape: [batch, q_blocks, heads_q, groups, 2]}
      tiles_claimed: *tiles_claimed
      seqlen_q: i32
      seqlen_k: i32
      heads_q: i32
      heads_k: i32
      stride_qb: *stride
      stride_qs: *stride
      stride_qh: *stride
      stride_kb: *stride
      stride_ks: *stride
      stride_kh: *stride
      stride_vb: *stride
      stride_vs: *stride
      stride_vh: *stride
      softmax_scale_log2: f32
      q_block_offset: i32   # the first query block's number among the key blocks
      sink_block_begin: i32
      sink_block_end: i32
      sms: i32              # how many SMs the persistent CTAs fill
    axes: {alignment: [16, 2]}
    builds:
      - <<: *attention_sm90
        when: {alignment: 16}
      - <<: *attention_sm120
        when: {alignment: 16}
      - <<: *attention_triton
        targets: [sm100, sm103]
        when: {alignment: 16}
        constants: {PEEL_LAST_BLOCK: true}
        options: {num_warps: 8, num_stages: 2}
        descriptors: *by_tma
      - <<: *attention_triton
        targets: [gfx950]
        when: {alignment: 16}
        constants: {PEEL_LAST_BLOCK: true}
        options: {num_warps: 4, num_stages: 2, matrix_instr_nonkdim: 16}
      - <<: *attention_triton
        targets: [gfx950]
        constants: {PEEL_LAST_BLOCK: false}
        options: {num_warps: 4, num_stages: 1, matrix_instr_nonkdim: 16}
      - <<: *attention_triton
        targets: [sm90, sm100, sm103, sm120]
        constants: {PEEL_LAST_BLOCK: false}
        options: {num_warps: 8, num_stages: 2}

  sol_bounds:
    args:
      kv_lens: {type: i32*, shape: [batch], strides: [stride_lens]}
      bounds: {<<: *bounds, output: true}
      stride_lens: i64
      seqlen_q: i32
      seqlen_k: i32
      q_offset: i32
      sink_start: i32
      sink_tokens: i32
    builds:
      - toolchain: triton
        source: precast_kernels.sol.impls.prepare_triton:find_bounds
        options: {num_warps: 1}
        grid: batch

  sol_summaries_padded:
    args: {<<: *summaries_args, bounds: *bounds}
    axes: {alignment: [16]}
    builds: *summaries_builds

  sol_moments_padded:
    args: {<<: *moments_args, bounds: *bounds}
    builds: *moments_builds

  sol_thresholds_padded:
    args: {<<: *thresholds_args, bounds: *bounds}
    axes: {alignment: [16], thresh_type: [diag, exact]}
    builds: *thresholds_builds

  sol_attention_padded:
    args: {<<: *attention_args, bounds: *bounds}
    axes: {alignment: [16]}
    builds:
      - *attention_sm90
      - *attention_sm120
      - <<: *attention_triton
        targets: [gfx950]
        constants: {PEEL_LAST_BLOCK: true}
        options: {num_warps: 4, num_stages: 2, matrix_instr_nonkdim: 16}
      - <<: *attention_triton
        targets: [sm100, sm103]
        constants: {PEEL_LAST_BLOCK: true}
        options: {num_warps: 8, num_stages: 2}
        descriptors: *by_tma
