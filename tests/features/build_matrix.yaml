# One small kernel for each thing that other people's kernels do.
library: features
targets: [sm90, gfx950]

kernels:
  # In a script that wants a GPU as it is imported, behind autotune and heuristics.
  tuned:
    args:
      x: {type: f32*, shape: [n]}
      y: {type: $dtype*, shape: [n], output: true}
      n: i32
    axes: {dtype: [f16], activation: [relu, none]}
    builds:
      - toolchain: triton
        source: 01-script.py:convert
        constants: {BLOCK: 64, IS_EVEN: false, TO: $dtype, ACTIVATION: $activation}
        grid: cdiv(n, BLOCK)

  host_descriptors:
    args:
      x: {type: f16*, shape: [rows, columns], strides: [pitch, 1], descriptor: [SIDE, SIDE]}
      y: {type: f16*, shape: [columns, rows], descriptor: [SIDE, SIDE], output: true}
    builds:
      - &transpose
        toolchain: triton
        source: package/tiles/transpose.py:from_descriptors
        constants: {SIDE: 32}
        grid: cdiv(rows, SIDE), cdiv(columns, SIDE)

  # Descriptors made in the kernel need scratch memory.
  kernel_descriptors:
    args:
      x: {type: f16*, align: 16, shape: [rows, columns], strides: [pitch, 1]}
      y: {type: f16*, align: 16, shape: [columns, rows], output: true}
      rows: i32
      columns: i32
      pitch: i32
    builds:
      - {<<: *transpose, source: "package/tiles/transpose.py:from_pointers"}

  clustered:
    targets: [sm90]
    args: {a: &square {type: f16*, align: 16}, b: *square, c: {type: f32*, align: 16, output: true}}
    builds:
      - toolchain: triton
        source: 01-script.py:multiply
        options: {num_ctas: 2}
        grid: 1

  # A jit function with a Constexpr and no stream.
  cute_function:
    targets: [sm90]
    args:
      x: {type: f32*, shape: [rows, 32], strides: [pitch, 1], output: true}
    builds:
      - {toolchain: cute, source: "increment.py:increment", constants: {by: 3}}
