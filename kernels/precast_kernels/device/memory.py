"""Loads, stores and `cp.async` for the CuTe DSL, by integer address.

The DSL's copy atoms, `ldmatrix` and `stmatrix` among them, take their addresses from a layout. The
FP4 kernels permute K and pick their own swizzles, so they compute each lane's address once and add
constants to it. These functions take such an address, and keep their order in the program.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, Numeric, Uint32, cute, select_

from precast_kernels.device.ptx import asm, register_list


def load_global_v4(address: Int64) -> list[Uint32]:
    """Returns four words of read-only global memory, without keeping them in L1."""
    code = "ld.global.nc.L1::no_allocate.v4.u32 {$0, $1, $2, $3}, [$4];"
    return asm(code, [Uint32] * 4, Int64(address), pure=False)


def load_global_v4_or_zeros(address: Int64, predicate: Boolean) -> list[Uint32]:
    """Returns four words of read-only global memory, or zeros unread if not `predicate`."""
    code = """{
        .reg .pred p; setp.ne.b32 p, $5, 0;
        mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
        @p ld.global.nc.v4.u32 {$0, $1, $2, $3}, [$4];
    }"""
    return asm(code, [Uint32] * 4, Int64(address), Int32(select_(predicate, 1, 0)), pure=False)


def load_global_bits(address: Int64, predicate: Boolean, bits: int) -> Uint32:
    """Returns 8, 16 or 32 bits of read-only global memory, or zero unread if not `predicate`."""
    load = f"ld.global.nc.u{bits}"
    code = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p {load} $0, [$1]; }}"
    return asm(code, [Uint32], Int64(address), Int32(select_(predicate, 1, 0)), pure=False)[0]


def load_global_byte(address: Int64, predicate: Boolean) -> Uint32:
    """Returns a byte of read-only global memory, or zero without reading if not `predicate`."""
    return load_global_bits(address, predicate, 8)


def load_global_cached(address: Int64, count: int, dtype: type[Numeric] = Int32) -> list[Numeric]:
    """Returns 1, 2 or 4 words of read-only global memory, and keeps them in L1 for other warps."""
    kind = f"v{count}.b32 {register_list(0, count)}" if count > 1 else "b32 $0"
    return asm(f"ld.global.nc.{kind}, [${count}];", [dtype] * count, Int64(address), pure=False)


def store_global(address: Int64, words: Sequence[Uint32], predicate: Boolean, kind: str) -> None:
    """Stores `words` if `predicate`. `kind` is the PTX type, such as `u16` or `v2.b32`."""
    values = register_list(2, len(words))
    code = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global.{kind} [$0], {values}; }}"
    asm(code, [], Int64(address), Int32(select_(predicate, 1, 0)), *words, pure=False)


def load_shared(address: Int32, kind: str = "u32") -> Numeric:
    """Returns one value of the PTX type `kind`: a Float32 for `f32`, and otherwise a Uint32."""
    result = Float32 if kind == "f32" else Uint32
    return asm(f"ld.shared.{kind} $0, [$1];", [result], Int32(address), pure=False)[0]


def load_shared_v2(address: Int32) -> list[Uint32]:
    """Returns two words from a multiple of 8 bytes."""
    return asm("ld.shared.v2.b32 {$0, $1}, [$2];", [Uint32] * 2, Int32(address), pure=False)


def load_shared_v4(address: Int32, dtype: type[Numeric] = Uint32) -> list[Numeric]:
    """Returns a 16-byte vector as four values of `dtype`."""
    return asm("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", [dtype] * 4, Int32(address), pure=False)


def store_shared(address: Int32, value: Numeric, kind: str = "b32") -> None:
    """Stores one value of the PTX type `kind`."""
    asm(f"st.shared.{kind} [$0], $1;", [], Int32(address), value, pure=False)


def store_shared_v4(address: Int32, words: Sequence[Numeric]) -> None:
    """Stores four 32-bit values as a 16-byte vector."""
    asm("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", [], Int32(address), *words, pure=False)


def store_cluster_v4(
    address: Int32, rank: Int32, words: Sequence[Numeric], barrier: cute.Pointer
) -> None:
    """Stores four words in the cluster's CTA `rank`, and counts them off on its `barrier`.

    `cute.arch.store_async_dsmem` takes integers only, and would convert floats by value.
    """
    code = """{
        .reg .b32 there, counter;
        mapa.shared::cluster.u32 there, $0, $1;
        mapa.shared::cluster.u32 counter, $2, $1;
        st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32
            [there], {$3, $4, $5, $6}, [counter];
    }"""
    asm(code, [], Int32(address), Int32(rank), Int32(barrier.toint()), *words, pure=False)


def arrive_unless_null(barrier: Int32) -> None:
    """Arrives at the mbarrier that has this address, or does nothing for 0, with no branch."""
    code = "{ .reg .pred p; setp.ne.b32 p, $0, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
    asm(code, [], Int32(barrier), pure=False)


def ldmatrix_x4(address: Int32, transposed: bool = False) -> list[Uint32]:
    """Loads four 8 × 8 matrices of 16 bits. Lane l names row l % 8 of matrix l // 8."""
    shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
    code = f"ldmatrix.sync.aligned.{shape}.shared.b16 {register_list(0, 4)}, [$4];"
    return asm(code, [Uint32] * 4, Int32(address), pure=False)


def stmatrix_x4(address: Int32, words: Sequence[Uint32]) -> None:
    """Stores four 8 × 8 matrices of 16 bits. Lane l names row l % 8 of matrix l // 8."""
    code = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
    asm(code, [], Int32(address), *words, pure=False)


def cp_async_row(
    destination: Int32, source: Int64, *, row: int, rows: Int32, pitch: Int32, size: int
) -> None:
    """Starts one thread's copy of `size` bytes from `source + row · pitch` to shared memory.

    If `row >= rows`, it writes zeros and reads nothing.
    """
    cache = "cg.shared.global.L2::256B" if size == 16 else "ca.shared.global.L2::128B"
    code = f"""{{
        .reg .pred past; .reg .b64 from;
        setp.le.s32 past, $2, {row};
        mad.wide.u32 from, $3, {row}, $1;
        cp.async.{cache} [$0], [from], {size}, past;
    }}"""
    asm(code, [], Int32(destination), Int64(source), Int32(rows), Int32(pitch), pure=False)
