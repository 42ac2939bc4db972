# The GEMM of 16-bit activations and packed FP4 weights, and the two kernels that make it an expert
# layer. fp4_gemm/kernels.yaml explains the constants and the costs. The hint `layout` names the
# order in which a build wants its weights, from layouts.py. It is the same for all of a target's.

x-shared:
  # A weight as its layout has packed it. A value is its code, times its scale, times its row's.
  weight: &weight
    codes:
      type: byte*
      align: 16
      shape: [experts, codes_1, codes_2, codes_3]
      strides: [stride_c0, stride_c1, stride_c2, 1]
    scales: {type: byte*, align: 16, shape: [experts, scale_rows, scale_columns]}
    row_scales: {type: f32*, shape: [experts, n]}

  triton: &triton
    toolchain: triton
    source: precast_kernels.fp4_gemm.impls.weight_only_triton:gemm
    constants: {FP4_FORMAT: $fp4_format, TILE_N: 128}
    grid: split_k * m_tiles * cdiv(n, TILE_N)
    hints: {layout: row_pairs, start_ns: 3000, max_split_k: 8}
  tma: &tma
    <<: *triton
    options: {num_warps: 8}
    descriptors: {x: [TILE_M, TILE_K], codes: [1, 64, 2, TILE_K_BYTES]}
  tiles:
    - &m16 {TILE_M: 16, TILE_K: 256, TILE_K_BYTES: 128}
    - &m64 {TILE_M: 64, TILE_K: 128, TILE_K_BYTES: 64}
    - &m128 {TILE_M: 128, TILE_K: 128, TILE_K_BYTES: 64}
    - &m256 {TILE_M: 256, TILE_K: 128, TILE_K_BYTES: 64}

  # BATCH_K is the K that a warp dequantizes while the K before is being multiplied. With
  # PRODUCER_REGISTERS, the producer is a warpgroup, which gives the consumers the rest of its own.
  sm90: &sm90
    targets: [sm90]
    toolchain: cute
    source: precast_kernels.fp4_gemm.impls.sm90_linear.kernel:LinearGemm
    constants:
      {FP4_FORMAT: $fp4_format, DTYPE: $dtype, TILE_N: 128, BATCH_K: 64, CTAS_PER_SM: 1,
       MAX_CLUSTER_SIZE: 6}
    hints: {layout: sm90_blocks}
  sm90_tiles: &sm90_tiles
    16x128:
      constants: {TILE_M: 16, CTAS_PER_SM: 2, STAGES: 8}
      hints:
        {start_ns: 2150, step_ns: 271, lone_step_ns: 290, load_ns: 435, next_tile_ns: 400,
         reduce_ns: 400}
    32x128:
      constants: {TILE_M: 32, CTAS_PER_SM: 2, STAGES: 6}
      hints:
        {start_ns: 2250, step_ns: 303, lone_step_ns: 312, load_ns: 425, next_tile_ns: 450,
         reduce_ns: 550}
    64x128:
      constants: {TILE_M: 64, STAGES: 8}
      hints: {start_ns: 2200, step_ns: 425, next_tile_ns: 650, reduce_ns: 800}
    96x128:
      constants: {TILE_M: 96, STAGES: 6}
      hints: {start_ns: 2250, step_ns: 503, next_tile_ns: 900, reduce_ns: 1150}
    128x128:
      constants: {TILE_M: 128, STAGES: 5}
      hints: {start_ns: 2250, step_ns: 626, next_tile_ns: 1050, reduce_ns: 1700}
    144x128:
      constants: {TILE_M: 144, STAGES: 5}
      hints: {start_ns: 2300, step_ns: 700, next_tile_ns: 1300, reduce_ns: 1950}
    192x128:
      constants: {TILE_M: 192, STAGES: 3}
      hints: {start_ns: 2850, step_ns: 925, next_tile_ns: 1750, reduce_ns: 2450}
    256x128:
      constants: {TILE_M: 256, STAGES: 3, PRODUCER_REGISTERS: 40}
      hints: {start_ns: 3150, step_ns: 1268, next_tile_ns: 2700, reduce_ns: 3750}
  # These read less of x from L2, and divide gpt-oss's 2,880.
  sm90_wide_tiles: &sm90_wide_tiles
    32x192:
      constants: {TILE_M: 32, TILE_N: 192, STAGES: 10}
      hints: {start_ns: 2200, step_ns: 450, load_ns: 710, next_tile_ns: 600, reduce_ns: 600}
    128x192:
      constants: {TILE_M: 128, TILE_N: 192, STAGES: 4, PRODUCER_REGISTERS: 32}
      hints: {start_ns: 2800, step_ns: 945, next_tile_ns: 1100, reduce_ns: 2200}

  dequantize: &dequantize
    toolchain: triton
    source: precast_kernels.fp4_gemm.impls.weight_only_triton:dequantize_weight
    constants: {TILE_N: 32, TILE_K: 256}
    grid: cdiv(n, TILE_N) * cdiv(k, TILE_K)

kernels:
  # out = activation(x · weightᵀ + bias), in fp32 until it is stored.
  fp4_linear:
    args:
      x: {type: $dtype*, align: 16, shape: [m, k], strides: [stride_xm, 1]}
      <<: *weight
      # [experts, n], in one of the two dtypes, or neither.
      bias: {type: $dtype*, optional: true}
      bias_f32: {type: f32*, optional: true}
      # For a grouped GEMM, [m_tiles, 4]: each tile's expert, first row of x and number of rows,
      # and a zero. The tiles that aren't used come last, and have no rows.
      tiles: {type: i32*, align: 16, optional: true}
      out: {type: $dtype*, output: true, shape: [m, out_columns]}
      # With a split-K that needs a second launch, one fp32 copy of `out` for each split index.
      partials: {type: f32*, output: true, optional: true}
      m_tiles: i32
      activation: i32  # 0 for none, 1 for swiglu or 2 for swiglu_oai, which halve the columns
      split_k: i32
      sms: i32  # the GPU's, for a persistent grid
      m: i32
      n: i32
      k: {type: i32, multiple_of: 32}
      scale_rows: i32
      stride_xm: {type: i64, multiple_of: 8}
      stride_c0: {type: i64, multiple_of: 16}
      stride_c1: {type: i64, multiple_of: 16}
      stride_c2: {type: i64, multiple_of: 16}
    axes: {fp4_format: [mxfp4, nvfp4], dtype: [bf16, f16]}
    builds:
      - <<: *sm90
        when: {dtype: bf16}
        configs: {<<: [*sm90_tiles, *sm90_wide_tiles]}
      - <<: *sm90
        configs: *sm90_tiles
      - <<: *tma
        targets: [sm100, sm103]
        configs:
          16x128: {constants: *m16, options: {num_stages: 4}, hints: {step_ns: 220}}
          64x128: {constants: *m64, hints: {step_ns: 330}}
          128x128: {constants: *m128, hints: {step_ns: 600}}
          256x128: {constants: *m256, hints: {step_ns: 1000}}
      - <<: *tma
        targets: [sm120]
        configs:
          16x128: {constants: *m16, hints: {step_ns: 900}}
          64x128: {constants: *m64, hints: {step_ns: 1900}}
          128x128: {constants: *m128, hints: {step_ns: 3600}}
      - <<: *triton
        targets: [gfx950]
        configs:
          16x128: {constants: {TILE_M: 16, TILE_K: 256}, hints: {step_ns: 400}}
          64x128: {constants: {TILE_M: 64, TILE_K: 128}, hints: {step_ns: 750}}
          128x128:
            constants: {TILE_M: 128, TILE_K: 128}
            options: {num_warps: 8}
            hints: {step_ns: 1250}

  # One MXFP4 matrix in bf16, for torch's own GEMM. plan.py's DequantizePlan explains the hints.
  fp4_linear_dequantize:
    args:
      <<: *weight
      out: {type: bf16*, align: 16, output: true, shape: [n, k]}
      n: i32
      k: {type: i32, multiple_of: 32}
    exclude:
      - {target: sm90, reason: its own GEMM keeps up with cuBLAS at every size}
    builds:
      - <<: *dequantize
        targets: [sm100, sm103]
        hints: {start_ns: 6000, dequantize_ns: 950, step_ns: 410}
      - <<: *dequantize
        targets: [sm120]
        hints: {start_ns: 6000, dequantize_ns: 4800, step_ns: 3150}
      - <<: *dequantize
        targets: [gfx950]
        hints: {start_ns: 6000, dequantize_ns: 1900, step_ns: 850}

  fp4_moe_route:
    args:
      # It only copies rows, so it takes the bits of either dtype.
      x: {type: i16*, align: 16, shape: [tokens, hidden], strides: [stride_x, 1]}
      ids_i32: {type: i32*, optional: true}  # [tokens, topk], in one of the two dtypes
      ids_i64: {type: i64*, optional: true}
      sorted: {type: i16*, align: 16, output: true, shape: [pairs, hidden]}
      positions: {type: i32*, output: true, shape: [pairs]}
      tiles: {type: i32*, align: 16, output: true, shape: [m_tiles, 4]}
      experts: i32
      topk: i32
      tile_m: i32
      pairs: i32
      m_tiles: i32
      hidden: {type: i32, multiple_of: 8}
      stride_x: {type: i64, multiple_of: 8}
    builds:
      - toolchain: cuda
        source: precast_kernels.fp4_layers.impls.route:route<THREADS>
        constants: {THREADS: 512}
        block: THREADS
        grid: min(pairs, 2 * sm_count)
        shared: 8 * experts

  fp4_moe_combine:
    args:
      rows: {type: $dtype*, align: 16, shape: [pairs, hidden]}
      positions: {type: i32*, shape: [pairs]}
      weights: {type: $dtype*, optional: true}  # [tokens, topk], in one of the two dtypes
      weights_f32: {type: f32*, optional: true}
      out: {type: $dtype*, align: 16, output: true, shape: [tokens, hidden]}
      topk: i32
      hidden: {type: i32, multiple_of: 32}
    axes: {dtype: [bf16, f16]}
    builds:
      - toolchain: triton
        source: precast_kernels.fp4_layers.impls.combine_triton:combine
        constants: {SLOTS: 4, BLOCK: 1024}
        grid: tokens * cdiv(hidden, BLOCK)
