# out = alpha · A · Bᵀ. A CTA computes a tile of TILE_M rows of A by TILE_N rows of B.
#
# Constants
#   FP4_FORMAT        mxfp4 or nvfp4
#   A_FORMAT          packed, or unquantized: bf16 that the kernel rounds to MXFP4
#   B_LAYOUT          row_major, or shuffled as AMD's aiter has it
#   TILE_K, STAGES    the K that a pipeline stage holds, and how many stages there are
#   CTAS_PER_SM       how many CTAs the kernel is tuned to share an SM; by default, all that fit
#   MAX_CLUSTER_SIZE  the largest split-K that the kernel reduces within its launch
#   SCALE_LOAD_BYTES  4 where a row's scales are aligned 32-bit words; 1 takes any strides
#   A_STAGES          makes a config two-pass: the stages of A, which a first launch dequantizes
#   DEQUANT_*         the warps that dequantize A for wgmma, and the stages that they fill
# Hints are the planner's: plan.py's GemmConfig explains them. sm90's costs are fitted to an H100
# by benchmarks/gemm_costs.py, and the others are estimates.

x-shared:
  # With a split-K that needs a second launch, `partials` takes one fp32 copy of `out` for each
  # split index. `a_blocked` and `b_blocked` say whether that operand's scales are blocked.
  options: &options
    partials: {type: f32*, output: true, optional: true}
    alpha_tensor: {type: f32*, optional: true}
    alpha: f32
    split_k: i32

  # Blocked scales are passed as [batch, tiles of 128 rows, their bytes]. `out` must be dense, but
  # may be transposed.
  nvfp4_args: &nvfp4_args
    a: {type: byte*, align: 16, shape: [batch, m, k_bytes], strides: [stride_ab, k_bytes, 1]}
    a_scales:
      type: byte*
      shape: [batch, a_scale_rows, a_scale_columns]
      strides: [stride_asb, stride_asm, stride_ask]
    b: {type: byte*, align: 16, shape: [batch, n, k_bytes], strides: [stride_bb, k_bytes, 1]}
    b_scales:
      type: byte*
      shape: [batch, b_scale_rows, b_scale_columns]
      strides: [stride_bsb, stride_bsn, stride_bsk]
    out:
      type: $dtype*
      output: true
      shape: [batch, m, n]
      strides: [stride_ob, stride_om, stride_on]
    <<: *options
    a_blocked: i32
    b_blocked: i32
    batch: i32
    m: i32
    n: i32
    k_bytes: {type: i32, multiple_of: 32}
    stride_ab: {type: i64, multiple_of: 16}
    stride_asb: i64
    stride_asm: i64
    stride_ask: i64
    stride_bb: {type: i64, multiple_of: 16}
    stride_bsb: i64
    stride_bsn: i64
    stride_bsk: i64
    stride_om: i64
    stride_on: i64

  grid: &grid split_k * cdiv(m, TILE_M) * cdiv(n, TILE_N)
  batch_grid: &batch_grid split_k * cdiv(m, TILE_M) * cdiv(n, TILE_N) * batch

  sm90: &sm90
    targets: [sm90]
    toolchain: cute
    source: precast_kernels.fp4_gemm.impls.sm90_mma.kernel:MmaGemm
  wgmma: &wgmma precast_kernels.fp4_gemm.impls.sm90_wgmma.kernel:WgmmaGemm
  mma_split: &mma_split {TILE_N: 32, CTAS_PER_SM: 1, STAGES: 2, MAX_CLUSTER_SIZE: 4}
  mma_tile: &mma_tile {TILE_N: 32, WARPS: 4, STAGES: 2}
  wgmma_tile: &wgmma_tile {CTAS_PER_SM: 1, MAX_CLUSTER_SIZE: 6, DEQUANT_STAGES: 2}
  second_pass: &second_pass precast_kernels.fp4_gemm.impls.sm90_wgmma.second_pass:SecondPass
  two_pass_tile: &two_pass_tile {TILE_N: 128, CTAS_PER_SM: 1, MAX_CLUSTER_SIZE: 6, STAGES: 3}
  # The tiles that several of the GEMMs have. Their costs differ, by the work of dequantizing.
  sm90_tiles:
    - &8x32 {constants: {<<: *mma_tile, TILE_M: 8, CTAS_PER_SM: 4}}
    - &16x32 {constants: {<<: *mma_tile, TILE_M: 16, CTAS_PER_SM: 3}}
    - &16x32_split {constants: {<<: *mma_split, TILE_M: 16, WARPS: 8}}
    - &32x128
      source: *wgmma
      constants: {<<: *wgmma_tile, TILE_M: 32, TILE_N: 128, STAGES: 4, DEQUANT_WARPS: 4}
    - &64x128
      source: *wgmma
      constants: {<<: *wgmma_tile, TILE_M: 64, TILE_N: 128, STAGES: 4, DEQUANT_WARPS: 4}
    - &128x128
      source: *wgmma
      constants:
        {<<: *wgmma_tile, TILE_M: 128, TILE_N: 128, STAGES: 2, DEQUANT_WARPS: 8,
         CONSUMER_REGISTERS: 136}
    - &88x128_two_pass
      source: *second_pass
      constants: {<<: *two_pass_tile, TILE_M: 88, STAGES: 4, A_STAGES: 8}
    - &144x128_two_pass
      source: *second_pass
      constants: {<<: *two_pass_tile, TILE_M: 144, A_STAGES: 8}
    - &192x128_two_pass
      source: *second_pass
      constants: {<<: *two_pass_tile, TILE_M: 192, A_STAGES: 7}
    - &256x128_two_pass
      source: *second_pass
      constants: {<<: *two_pass_tile, TILE_M: 256, A_STAGES: 5}
    - &272x128_two_pass
      source: *second_pass
      constants: {<<: *two_pass_tile, TILE_M: 272, A_STAGES: 5}

  gfx950: &gfx950
    targets: [gfx950]
    toolchain: hip
    block: 64 * WAVES
    grid: *grid
    hints: {start_ns: 2000, max_split_k: 4}
  mfma_tiles:
    - &mfma_16x16 {constants: {TILE_M: 16, TILE_N: 16, WAVES: 1}, hints: {step_ns: 110}}
    - &mfma_16x64 {constants: {TILE_M: 16, TILE_N: 64, WAVES: 4}, hints: {step_ns: 150}}
    - &mfma_16x128 {constants: {TILE_M: 16, TILE_N: 128, WAVES: 4}, hints: {step_ns: 220}}
    - &mfma_32x32 {constants: {TILE_M: 32, TILE_N: 32, WAVES: 1}, hints: {step_ns: 140}}
    - &mfma_32x128 {constants: {TILE_M: 32, TILE_N: 128, WAVES: 4}, hints: {step_ns: 300}}
    - &mfma_32x192 {constants: {TILE_M: 32, TILE_N: 192, WAVES: 6}, hints: {step_ns: 425}}

  triton: &triton
    toolchain: triton
    source: precast_kernels.fp4_gemm.impls.dot_scaled_triton:gemm
    options: {num_warps: 8}
    hints: {start_ns: 3000, max_split_k: 8}
  triton_tiles:
    - &small_tile {constants: {TILE_M: 16, SCALE_LOAD_BYTES: 4}, hints: {step_ns: 175}}
    - &large_tile {constants: {TILE_M: 128, SCALE_LOAD_BYTES: 4}, hints: {step_ns: 300}}
    - &small_tile_bytes {<<: *small_tile, constants: {TILE_M: 16, SCALE_LOAD_BYTES: 1}}
    - &large_tile_bytes {<<: *large_tile, constants: {TILE_M: 128, SCALE_LOAD_BYTES: 1}}

  # What SCALE_LOAD_BYTES: 4 needs. Of two configs with equal costs the planner takes the first, so
  # these come before the configs that load bytes.
  scale_words: &scale_words
    a_scales: {align: 4}
    b_scales: {align: 4}
    stride_asm: {multiple_of: 4}
    stride_bsn: {multiple_of: 4}
    stride_ask: {equals: 1}
    stride_bsk: {equals: 1}
  mxfp4_words: &mxfp4_words
    promises: {<<: *scale_words, k_bytes: {multiple_of: 64}}
  nvfp4_words: &nvfp4_words
    promises: {<<: *scale_words, stride_asb: {multiple_of: 4}, stride_bsb: {multiple_of: 4}}

  triton_fused: &triton_fused
    <<: *triton
    source: precast_kernels.fp4_gemm.impls.dot_scaled_triton:quantize_and_gemm
    constants: {TILE_N: 128, TILE_K: 256}
    descriptors: {a: [TILE_M, TILE_K], b: [8, 8, 256]}
    grid: *grid
    configs:
      16x128: {constants: {TILE_M: 16}, hints: {step_ns: 175}}
      64x128: {constants: {TILE_M: 64}, hints: {step_ns: 350}}

kernels:
  mxfp4_gemm:
    args:
      a: {type: bf16*, align: 16, shape: [m, k]}
      a_scales: {type: byte*, present: false}
      # Tiles of 16 rows by one group of 32 values.
      b: {type: byte*, align: 16, shape: [b_row_tiles, groups, 256]}
      b_scales: {type: byte*, align: 16, shape: [padded_n, padded_groups]}
      out: {type: $dtype*, output: true, shape: [m, n]}
      <<: *options
      a_blocked: {type: i32, equals: 0}
      b_blocked: {type: i32, equals: 0}
      m: i32
      n: {type: i32, multiple_of: 16}
      groups: {type: i32, multiple_of: 2}
      padded_groups: {type: i32, multiple_of: 8}
    axes: {dtype: bf16}
    builds:
      - <<: *sm90
        constants: {FP4_FORMAT: mxfp4, A_FORMAT: unquantized, B_LAYOUT: shuffled}
        configs:
          8x32:
            <<: *8x32
            hints: {start_ns: 2100, step_ns: 133, lone_step_ns: 214, next_tile_ns: 100}
          8x32_split:
            constants: {<<: *mma_split, TILE_M: 8, WARPS: 16}
            hints: {start_ns: 2900, step_ns: 124, next_tile_ns: 1650, reduce_ns: 0}
          16x32:
            <<: *16x32
            hints: {start_ns: 2150, step_ns: 174, lone_step_ns: 254, next_tile_ns: 50}
          16x32_split:
            constants: {<<: *mma_split, TILE_M: 16, WARPS: 16}
            hints: {start_ns: 3100, step_ns: 154, next_tile_ns: 1750, reduce_ns: 250}
          32x128:
            <<: *32x128
            hints: {start_ns: 2950, step_ns: 595, next_tile_ns: 1400, reduce_ns: 700}
          64x128:
            source: *wgmma
            constants: {<<: *wgmma_tile, TILE_M: 64, TILE_N: 128, STAGES: 3, DEQUANT_WARPS: 8}
            hints: {start_ns: 3200, step_ns: 756, next_tile_ns: 2450, reduce_ns: 950}
          64x192:
            source: *wgmma
            constants: {<<: *wgmma_tile, TILE_M: 64, TILE_N: 192, STAGES: 2, DEQUANT_WARPS: 4}
            hints: {start_ns: 3650, step_ns: 917, next_tile_ns: 2900, reduce_ns: 1350}
          16x128_two_pass:
            source: *second_pass
            constants: {<<: *two_pass_tile, TILE_M: 16, CTAS_PER_SM: 2, STAGES: 5, A_STAGES: 8}
            hints:
              {start_ns: 3500, step_ns: 469, lone_step_ns: 554, next_tile_ns: 1300, reduce_ns: 1150}
          32x128_two_pass:
            source: *second_pass
            constants: {<<: *two_pass_tile, TILE_M: 32, CTAS_PER_SM: 2, STAGES: 4, A_STAGES: 8}
            hints:
              {start_ns: 3700, step_ns: 493, lone_step_ns: 610, next_tile_ns: 1300, reduce_ns: 1100}
          56x128_two_pass:
            source: *second_pass
            constants: {<<: *two_pass_tile, TILE_M: 56, CTAS_PER_SM: 2, STAGES: 3, A_STAGES: 8}
            hints:
              {start_ns: 3900, step_ns: 530, lone_step_ns: 660, next_tile_ns: 1100, reduce_ns: 1200}
          88x128_two_pass:
            <<: *88x128_two_pass
            hints: {start_ns: 2850, step_ns: 718, next_tile_ns: 1000, reduce_ns: 1150}
          144x128_two_pass:
            <<: *144x128_two_pass
            hints: {start_ns: 3250, step_ns: 813, next_tile_ns: 2100, reduce_ns: 1450}
          192x128_two_pass:
            <<: *192x128_two_pass
            hints: {start_ns: 3500, step_ns: 923, next_tile_ns: 1650, reduce_ns: 1850}
          256x128_two_pass:
            <<: *256x128_two_pass
            hints: {start_ns: 3850, step_ns: 1137, next_tile_ns: 4450, reduce_ns: 3000}
          272x128_two_pass:
            <<: *272x128_two_pass
            hints: {start_ns: 3900, step_ns: 1204, next_tile_ns: 5450, reduce_ns: 3200}
      - <<: *gfx950
        source: precast_kernels.fp4_gemm.impls.gfx950_mfma:quantize_and_gemm<TILE_M, TILE_N, WAVES>
        configs:
          16x16: *mfma_16x16
          16x64: *mfma_16x64
          16x128: *mfma_16x128
          32x32: *mfma_32x32
          32x128: *mfma_32x128
          32x192: *mfma_32x192
      - <<: *triton_fused
        targets: [sm120]
        options: {num_warps: 8, num_stages: 2}  # a third would pass its 99 KiB of shared memory
      - *triton_fused

  mxfp4_gemm_prequant:
    args:
      a: {type: byte*, align: 16, shape: [m, k_bytes]}
      a_scales: {type: byte*, shape: [m, groups], strides: [stride_asm, stride_ask]}
      b: {type: byte*, align: 16, shape: [n, k_bytes]}
      b_scales: {type: byte*, shape: [n, groups], strides: [stride_bsn, stride_bsk]}
      out: {type: $dtype*, output: true, shape: [m, n], strides: [stride_om, stride_on]}
      <<: *options
      a_blocked: {type: i32, equals: 0}
      b_blocked: {type: i32, equals: 0}
      m: i32
      n: i32
      k_bytes: {type: i32, multiple_of: 32}
      stride_asm: i64
      stride_ask: i64
      stride_bsn: i64
      stride_bsk: i64
      stride_om: i64
      stride_on: i64
    axes: {dtype: bf16}
    builds:
      - <<: *sm90
        constants: {FP4_FORMAT: mxfp4, A_FORMAT: packed, B_LAYOUT: row_major}
        configs:
          8x32:
            <<: *8x32
            hints:
              {start_ns: 2850, step_ns: 127, lone_step_ns: 195, byte_scales_ns: 134,
               next_tile_ns: 1150}
          16x32:
            <<: *16x32
            hints:
              {start_ns: 3100, step_ns: 144, lone_step_ns: 214, byte_scales_ns: 144,
               next_tile_ns: 750}
          16x32_split:
            <<: *16x32_split
            hints:
              {start_ns: 3650, step_ns: 165, byte_scales_ns: 167, next_tile_ns: 1600, reduce_ns: 0}
          32x128:
            <<: *32x128
            hints:
              {start_ns: 2750, step_ns: 631, byte_scales_ns: 86, next_tile_ns: 1500, reduce_ns: 500}
          64x128:
            <<: *64x128
            hints:
              {start_ns: 3300, step_ns: 735, byte_scales_ns: 99, next_tile_ns: 1600, reduce_ns: 700}
          128x128:
            <<: *128x128
            hints:
              {start_ns: 4000, step_ns: 994, byte_scales_ns: 78, next_tile_ns: 2700,
               reduce_ns: 1300}
          88x128_two_pass:
            <<: *88x128_two_pass
            hints:
              {start_ns: 3100, step_ns: 725, byte_scales_ns: 48, next_tile_ns: 1100,
               reduce_ns: 1250}
          144x128_two_pass:
            <<: *144x128_two_pass
            hints:
              {start_ns: 3250, step_ns: 833, byte_scales_ns: 35, next_tile_ns: 2500,
               reduce_ns: 1900}
          192x128_two_pass:
            <<: *192x128_two_pass
            hints:
              {start_ns: 3900, step_ns: 901, byte_scales_ns: 17, next_tile_ns: 2700,
               reduce_ns: 2400}
          256x128_two_pass:
            <<: *256x128_two_pass
            hints: {start_ns: 4150, step_ns: 1167, next_tile_ns: 5750, reduce_ns: 3600}
          272x128_two_pass:
            <<: *272x128_two_pass
            hints: {start_ns: 4150, step_ns: 1240, next_tile_ns: 6500, reduce_ns: 4050}
      - <<: *gfx950
        source:
          precast_kernels.fp4_gemm.impls.gfx950_mfma:gemm<TILE_M, TILE_N, WAVES, SCALE_LOAD_BYTES>
        constants: {SCALE_LOAD_BYTES: 4}
        configs:
          16x16: {<<: [*mfma_16x16, *mxfp4_words]}
          16x64: {<<: [*mfma_16x64, *mxfp4_words]}
          16x128: {<<: [*mfma_16x128, *mxfp4_words]}
          32x32: {<<: [*mfma_32x32, *mxfp4_words]}
          32x128: {<<: [*mfma_32x128, *mxfp4_words]}
          32x192: {<<: [*mfma_32x192, *mxfp4_words]}
          16x64_bytes:
            constants: {TILE_M: 16, TILE_N: 64, WAVES: 4, SCALE_LOAD_BYTES: 1}
            hints: {step_ns: 150}
          32x128_bytes:
            constants: {TILE_M: 32, TILE_N: 128, WAVES: 4, SCALE_LOAD_BYTES: 1}
            hints: {step_ns: 300}
      - <<: *triton
        constants: {FP4_FORMAT: mxfp4, TILE_N: 128, TILE_K: 256}
        descriptors: {a: [TILE_M, 128], b: [TILE_N, 128]}
        grid: *grid
        configs:
          16x128: {<<: [*small_tile, *mxfp4_words]}
          128x128: {<<: [*large_tile, *mxfp4_words]}
          16x128_bytes: *small_tile_bytes
          128x128_bytes: *large_tile_bytes

  nvfp4_gemm:
    args: *nvfp4_args
    axes: {dtype: [f16, bf16]}
    builds:
      - <<: *sm90
        constants: {FP4_FORMAT: nvfp4, A_FORMAT: packed, B_LAYOUT: row_major}
        configs:
          8x32:
            <<: *8x32
            hints: {start_ns: 2500, step_ns: 113, lone_step_ns: 127, next_tile_ns: 300}
          16x32:
            <<: *16x32
            hints: {start_ns: 2750, step_ns: 111, lone_step_ns: 136, next_tile_ns: 700}
          16x32_split:
            <<: *16x32_split
            hints: {start_ns: 3400, step_ns: 125, next_tile_ns: 1500, reduce_ns: 350}
          32x32:
            constants: {<<: *mma_tile, TILE_M: 32, CTAS_PER_SM: 2}
            hints: {start_ns: 3150, step_ns: 157, lone_step_ns: 174, next_tile_ns: 800}
          32x128:
            <<: *32x128
            hints: {start_ns: 2850, step_ns: 407, next_tile_ns: 1650, reduce_ns: 750}
          64x128:
            <<: *64x128
            hints: {start_ns: 3200, step_ns: 509, next_tile_ns: 2150, reduce_ns: 1100}
          128x128:
            <<: *128x128
            hints: {start_ns: 3750, step_ns: 779, next_tile_ns: 2400, reduce_ns: 1600}
          88x128_two_pass:
            <<: *88x128_two_pass
            hints: {start_ns: 2850, step_ns: 546, next_tile_ns: 1450, reduce_ns: 1450}
          144x128_two_pass:
            <<: *144x128_two_pass
            hints: {start_ns: 3000, step_ns: 679, next_tile_ns: 2300, reduce_ns: 2250}
          192x128_two_pass:
            <<: *192x128_two_pass
            hints: {start_ns: 3150, step_ns: 914, next_tile_ns: 1950, reduce_ns: 2750}
          256x128_two_pass:
            <<: *256x128_two_pass
            hints: {start_ns: 3600, step_ns: 1207, next_tile_ns: 4850, reduce_ns: 3950}
      - <<: *triton
        targets: [gfx950]
        constants: {FP4_FORMAT: nvfp4, TILE_N: 128, TILE_K: 256, NATIVE: false}
        grid: *batch_grid
        configs:
          16x128: {<<: [*small_tile, *nvfp4_words]}
          128x128:
            <<: [*large_tile, *nvfp4_words]
            constants: {TILE_M: 128, TILE_K: 128, SCALE_LOAD_BYTES: 4}
          16x128_bytes: *small_tile_bytes
          128x128_bytes:
            <<: *large_tile
            constants: {TILE_M: 128, TILE_K: 128, SCALE_LOAD_BYTES: 1}
      - <<: *triton
        constants: {FP4_FORMAT: nvfp4, TILE_N: 128, TILE_K: 256}
        descriptors: {a: [1, TILE_M, 128], b: [1, TILE_N, 128]}
        grid: *batch_grid
        configs:
          16x128: {<<: [*small_tile, *nvfp4_words]}
          128x128: {<<: [*large_tile, *nvfp4_words]}
          16x128_bytes: *small_tile_bytes
          128x128_bytes: *large_tile_bytes

  nvfp4_gemv:
    args: *nvfp4_args
    axes: {dtype: [f16, bf16]}
    exclude:
      - {target: gfx950, reason: it has no instruction that looks bytes up by nibbles}
    builds:
      - toolchain: cuda
        source: precast_kernels.fp4_gemm.impls.gemv_dp4a:gemv<OUTPUT, TILE_N, WARPS>
        constants: {OUTPUT: $dtype, TILE_M: 1, WARPS: 8, CTAS_PER_SM: 32, K_GRANULE: 1024}
        # As many warps as make one wave of the grid. CTAS_PER_SM is for blocks of one warp.
        block: >-
          32 * min(max(CTAS_PER_SM * sm_count // max(m * cdiv(n, TILE_N) * batch, 1), 1),
                   cdiv(2 * k_bytes, K_GRANULE), WARPS)
        grid: cdiv(m, TILE_M) * cdiv(n, TILE_N) * batch
        configs:
          1x4: {constants: {TILE_N: 4}, hints: {start_ns: 2250, step_ns: 12, next_tile_ns: 700}}

  # The first launch of a two-pass GEMM. It takes an unquantized A as bytes, and as its own scales.
  fp4_gemm_first_pass:
    targets: [sm90]
    args:
      a: {type: byte*, align: 16, shape: [batch, m, row_bytes], strides: [stride_ab, row_bytes, 1]}
      a_scales:
        type: byte*
        shape: [batch, a_scale_rows, a_scale_columns]
        strides: [stride_asb, stride_asm, stride_ask]
      out: {type: f32*, align: 16, output: true}  # the second pass's `partials`
      a_blocked: i32
      batch: i32
      m: i32
      row_bytes: {type: i32, multiple_of: 32}
      stride_ab: {type: i64, multiple_of: 16}
      stride_asb: i64
      stride_asm: i64
      stride_ask: i64
    axes: {a_format: [unquantized, mxfp4, nvfp4]}
    builds:
      - toolchain: cute
        source: precast_kernels.fp4_gemm.impls.sm90_wgmma.first_pass:FirstPass
        constants: {A_FORMAT: $a_format, WARPS: 4}

  fp4_split_k_reduce:
    args:
      partials: {type: f32*, shape: [split_k, size]}
      out: {type: $dtype*, output: true}
      alpha_tensor: {type: f32*, optional: true}
      alpha: f32
      split_k: i32
      size: i64
    axes: {dtype: [f16, bf16]}
    exclude:
      - {target: sm90, reason: its GEMMs reduce a split-K within a cluster}
    builds:
      - toolchain: triton
        source: precast_kernels.fp4_gemm.impls.dot_scaled_triton:reduce_split_k
        constants: {BLOCK: 512}
        grid: cdiv(size, BLOCK)
