library: axpy
targets: [sm90, sm100, sm103, sm120, gfx950]

kernels:
  axpy:
    args:
      x: {type: f32*, align: 16}
      y: {type: f32*, align: 16, output: true}
      alpha: f32
      n: i32
    builds:
      - toolchain: triton
        source: kernel.py:axpy
        constants: {BLOCK: 1024}
        grid: cdiv(n, BLOCK)
