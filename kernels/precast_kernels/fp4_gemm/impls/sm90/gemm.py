"""The host code of the Hopper GEMMs that have FP4 on both sides."""

import abc

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute, select_
from cutlass.cutlass_dsl.cutlass import KernelLauncher

from precast_kernels.fp4_gemm.impls.sm90.arguments import Arguments, Operand, Tiling

_PORTABLE_CLUSTER_SIZE = 8


def check_cluster_size(max_cluster_size: int) -> None:
    """Raises unless every Hopper GPU can launch clusters of that size."""
    if max_cluster_size > _PORTABLE_CLUSTER_SIZE:
        raise ValueError(f"a cluster has at most {_PORTABLE_CLUSTER_SIZE} CTAs")


class HopperGemm(abc.ABC):
    """Launches a CTA for each tile and split index. The CTAs of one tile form a cluster."""

    starts_early = False  # while the launch before it runs, which the kernel must then wait for

    def __init__(
        self, tiling: Tiling, *, threads: int, ctas_per_sm: int, max_cluster_size: int
    ) -> None:
        check_cluster_size(max_cluster_size)
        self.tiling, self.threads = tiling, threads
        self.ctas_per_sm, self.max_cluster_size = ctas_per_sm, max_cluster_size

    @abc.abstractmethod
    def bind(self, args: Arguments, scratch: cute.Pointer) -> KernelLauncher:
        """Returns the kernel with its arguments, ready to launch. `scratch` is `partials`."""

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        a_scales: cute.Tensor | None,
        b: cute.Tensor,
        b_scales: cute.Tensor,
        out: cute.Tensor,
        partials: cute.Pointer,
        alpha_tensor: cute.Pointer,
        alpha: Float32,
        split_k: Int32,
        a_blocked: Int32,
        b_blocked: Int32,
        stream: CUstream,
    ) -> None:
        """Launches the GEMM. `partials` only brings a second pass its A: clusters add a split."""
        batch, m, n = (Int32(size) for size in (1, *out.shape)[-3:])
        fragments = self.fragments_in_a_row(b)
        m_tiles = cute.ceil_div(m, self.tiling.tile_m)
        n_tiles = cute.ceil_div(n, self.tiling.tile_n)
        args = Arguments(
            a=self.operand(a, a_scales, m, fragments, a_blocked),
            b=self.operand(b, b_scales, n, fragments, b_blocked),
            out=out.iterator,
            alpha_tensor=alpha_tensor,
            alpha=alpha,
            stride_om=Int64(out.stride[-2]),
            stride_on=Int64(out.stride[-1]),
            batch=batch,
            split_k=split_k,
            m_tiles=cute.FastDivmodDivisor(m_tiles),
            n_tiles=cute.FastDivmodDivisor(n_tiles),
        )
        self.bind(args, partials).launch(
            grid=[split_k * m_tiles * n_tiles * batch],
            block=[self.threads],
            cluster=self.cluster(split_k),
            stream=stream,
            min_blocks_per_mp=self.ctas_per_sm,
            # Unless this is given, the DSL asks the build machine's GPU.
            preferred_smem_carveout=100,
            use_pdl=self.starts_early,
        )

    def cluster(self, split_k: Int32) -> list[Int32] | None:
        """Returns the cluster's shape, or None for a kernel that never splits K."""
        return [split_k, 1, 1] if self.max_cluster_size > 1 else None

    def fragments_in_a_row(self, b: cute.Tensor) -> Int32:
        """Returns K / 32."""
        return Int32(b.shape[1] if self.tiling.b_layout == "shuffled" else b.shape[-1] // 16)

    def operand(
        self,
        values: cute.Tensor,
        scales: cute.Tensor | None,
        rows: Int32,
        fragments: Int32,
        blocked: Int32,
    ) -> Operand:
        """Returns a matrix or a batch as the kernels take it."""
        if scales is None:  # nothing reads the scales of an unquantized A
            scales = values
        operand = make_operand(values, scales, rows, fragments, blocked)
        if self.tiling.b_layout == "shuffled":  # its scales are dense, and A has none
            return operand._replace(tma_aligned=Int32(1))
        return operand


def make_operand(
    values: cute.Tensor, scales: cute.Tensor, rows: Int32, fragments: Int32, blocked: Int32
) -> Operand:
    """Returns the `Operand` of a matrix or a batch, whose scales are plain or `blocked`."""
    batch_stride, row_stride, group_stride = _three_strides(scales)
    strides = batch_stride | row_stride
    misaligned_bits = (scales.iterator.toint() | strides) & 15
    unfit = misaligned_bits | strides >> 40 | group_stride - 1 | blocked
    return Operand(
        values=values.iterator,
        scales=scales.iterator,
        rows=rows,
        fragments=fragments,
        batch_stride=_three_strides(values)[0],
        scale_batch_stride=batch_stride,
        scale_row_stride=row_stride,
        scale_group_stride=group_stride,
        blocked=blocked,
        tma_aligned=Int32(select_((unfit == 0) & (row_stride > 0), 1, 0)),
    )


def _three_strides(tensor: cute.Tensor) -> list[Int64]:
    """Returns the strides of a batch. A matrix is a batch of one, with a stride of zero."""
    return [Int64(stride) for stride in (0, *tensor.stride)[-3:]]
