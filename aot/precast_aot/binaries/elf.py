"""Opens an ELF file that may be damaged, and holds what the readers find in it."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from elftools.elf.elffile import ELFFile

from precast import CorruptArtifact

_MAX_SECTIONS = 20_000


@dataclass(frozen=True)
class KernelInfo:
    parameters: list[tuple[int, int]]  # offset and size
    registers: int
    static_shared: int
    spills: int  # bytes of stack or scratch memory a thread


@dataclass(frozen=True)
class Binary:
    arch: str  # as `Target.arch` spells it
    min_driver: str | None
    kernels: Mapping[str, KernelInfo]


@contextlib.contextmanager
def opened(content: bytes, name: str) -> Iterator[Any]:
    try:
        elf = ELFFile(io.BytesIO(content))
        if elf.num_sections() > _MAX_SECTIONS:
            raise ValueError("it claims too many sections")
        yield elf
    except Exception as error:  # pyelftools and msgpack raise a dozen kinds on damaged input
        raise CorruptArtifact(f"{name} can't be read: {str(error) or repr(error)}") from None


def section_bytes(elf: Any, name: str) -> bytes:
    """Empty when there is no such section. Never larger than the file, whatever it claims."""
    section = elf.get_section_by_name(name)
    if section is None:
        return b""
    start = section["sh_offset"]
    return bytes(elf.stream.getbuffer()[start : start + section["sh_size"]])
