"""Reads a cubin's architecture, and each kernel's parameters and resources."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from precast_aot.binaries.elf import Binary, KernelInfo, section_bytes

# Attributes in the `.nv.info` sections, as `cuobjdump -elf` names them.
_KPARAM_INFO, _KPARAM_INFO_V2 = 0x17, 0x45
_FRAME_SIZE, _MIN_STACK_SIZE, _REGCOUNT = 0x11, 0x12, 0x2F
_SIZED_VALUE = 4
_STO_CUDA_ENTRY = 0x10
_SYMBOL = struct.Struct("<IBBHQQ")
_RESERVED_SHARED = 1024  # from sm90 on, a kernel's shared section starts with the driver's part


def read_cubin(elf: Any) -> Binary:
    flags = elf["e_flags"]
    if elf["e_ident"]["EI_ABIVERSION"] < 8:
        sm, suffix, release = flags & 0xFF, "a" * bool(flags & 0x800), elf["e_version"]
        major = release // 10 if isinstance(release, int) else 12
    else:
        tool = section_bytes(elf, ".note.nv.tkinfo").decode("ascii", "replace")
        arch, cuda = re.search(r"-arch sm_\d+([af]?)", tool), re.search(r"release (\d+)\.", tool)
        if not arch or not cuda:
            raise ValueError("it doesn't say which compiler made it")
        sm, suffix, major = flags >> 8 & 0xFF, arch[1], int(cuda[1])
    by_symbol = {
        (attribute, *struct.unpack_from("<I", value)): struct.unpack_from("<I", value, 4)[0]
        for attribute, value in _attributes(section_bytes(elf, ".nv.info"))
        if attribute in (_FRAME_SIZE, _MIN_STACK_SIZE, _REGCOUNT)
    }
    kernels = {
        name: KernelInfo(
            parameters=_parameters(section_bytes(elf, f".nv.info.{name}")),
            registers=by_symbol[_REGCOUNT, index],
            static_shared=_static_shared(elf, name, sm),
            spills=max(by_symbol.get((a, index), 0) for a in (_FRAME_SIZE, _MIN_STACK_SIZE)),
        )
        for index, name in _entries(elf)
    }
    # A cubin loads on any driver of its compiler's CUDA major.
    return Binary(f"sm_{sm}{suffix}", f"{major}.0", kernels)


def _entries(elf: Any) -> Iterator[tuple[int, str]]:
    names = section_bytes(elf, ".strtab")
    for index, (name, _, other, *_) in enumerate(
        _SYMBOL.iter_unpack(section_bytes(elf, ".symtab"))
    ):
        if other & _STO_CUDA_ENTRY:
            yield index, names[name : names.index(0, name)].decode()


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        at += 4
        if form == _SIZED_VALUE:
            yield attribute, section[at : at + size]
            at += size


def _parameters(section: bytes) -> list[tuple[int, int]]:
    found = {}
    for attribute, value in _attributes(section):
        if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
            _, ordinal, offset, bits = struct.unpack("<IHHI", value)
            found[ordinal] = offset, bits >> 18 if attribute == _KPARAM_INFO else bits & 0xFFFF
    return [found[ordinal] for ordinal in sorted(found)]


def _static_shared(elf: Any, name: str, sm: int) -> int:
    section = elf.get_section_by_name(f".nv.shared.{name}")
    return max(section["sh_size"] - _RESERVED_SHARED * (sm >= 90), 0) if section else 0
