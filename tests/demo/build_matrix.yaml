# A user's library in small: every key of the matrix, on every toolchain.
library: demo
version: 1.2.0
targets: [sm90, sm100f, gfx950]

kernels:
  axpy:
    args:
      x: {type: $dtype*, align: 16}
      y: {type: $dtype*, output: true}
      alpha: f32
      n: i64
    axes:
      dtype: [f32, bf16]
      clamp: [false, true]
    exclude:
      - {dtype: bf16, clamp: true, reason: nothing calls it}
    builds:
      - toolchain: triton
        source: axpy.py:axpy
        constants: {CLAMP: $clamp}
        grid: cdiv(n, BLOCK)
        configs:
          small: {constants: {BLOCK: 128}, options: {num_warps: 4}}
          large: {constants: {BLOCK: 1024}, options: {num_warps: 8}}

  affine:
    args:
      x: {type: f32*, shape: [rows, 16], strides: [row_stride, step]}
      out: {type: f32*, shape: [rows, 16], output: true}
      bias: {type: f32*, present: $has_bias}
      gain: {type: f32*, optional: true}
      rows: i32
      row_stride: {type: i64, multiple_of: 16}
      step: {type: i32, equals: 1}
      shift: bf16
      negate: bool
      waves: {type: i32, host: true}
    axes:
      has_bias: [false, true]
    builds:
      - toolchain: triton
        source: affine.py:affine
        grid: min(rows, waves * sm_count)

  scale:
    targets: [sm90]
    args:
      x: {type: f32*, shape: [rows, columns]}
      y: {type: f32*, output: true}
      alpha: bf16
      n: i64
    builds:
      - toolchain: cute
        source: scale.py:Scale
        constants: {threads: 128}

  softmax:
    args:
      x: {type: $dtype*, shape: [rows, columns]}
      y: {type: $dtype*, shape: [rows, columns], output: true}
      positives: {type: i32*, output: true}
      columns: i32
    axes:
      dtype: [f16, bf16]
    builds:
      - toolchain: cuda
        source: softmax.cu:demo::softmax<T, BLOCK>
        constants: {T: $dtype, BLOCK: 128, GAIN: 2.0}
        options: {include: include}
        block: BLOCK
        grid: rows
        shared: 4 * columns

  gelu:
    targets: [gfx950]
    args: {x: {type: f16*, align: 4}, y: {type: f16*, align: 4, output: true}, pairs: i32}
    builds:
      - {toolchain: hip, source: "gelu.hip:gelu", block: 64, grid: 2}
