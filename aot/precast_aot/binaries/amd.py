"""Reads an hsaco's architecture, and each kernel's parameters and resources."""

import struct
from typing import Any

import msgpack

from precast_aot.binaries.elf import Binary, KernelInfo, section_bytes

_NT_AMDGPU_METADATA = 32


def read_hsaco(elf: Any) -> Binary:
    metadata = _metadata(section_bytes(elf, ".note"))
    kernels = {
        str(kernel[".name"]): KernelInfo(
            parameters=[
                (int(arg[".offset"]), int(arg[".size"]))
                for arg in kernel.get(".args", [])
                if not arg[".value_kind"].startswith("hidden_")
            ],
            registers=int(kernel[".vgpr_count"]),
            static_shared=int(kernel[".group_segment_fixed_size"]),
            spills=int(kernel[".private_segment_fixed_size"]),
        )
        for kernel in metadata["amdhsa.kernels"]
    }
    # `amdgcn-amd-amdhsa--gfx950`. Features would follow, in a binary that is not built for "any".
    return Binary(metadata["amdhsa.target"].split("-", 4)[4], None, kernels)


def _metadata(notes: bytes) -> Any:
    at = 0
    while at < len(notes):
        name_size, size, kind = struct.unpack_from("<III", notes, at)
        at += 12 + name_size + -name_size % 4
        if kind == _NT_AMDGPU_METADATA:
            return msgpack.unpackb(notes[at : at + size])
        at += size + -size % 4
    raise ValueError("it has no AMDGPU metadata")
