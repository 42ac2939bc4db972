"""A million launches from 8 threads, each on its own stream: wrong results and memory growth."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from timing import card

import precast

ARTIFACTS = Path(__file__).parents[1] / "build/axpy"
THREADS, LAUNCHES, N = 8, 1_000_000, 1024


def memory_kib() -> tuple[int, int]:
    """Resident on the host, and in use on the GPU."""
    free, total = torch.cuda.mem_get_info()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() // 1024, (total - free) // 1024


def main() -> None:
    axpy = precast.load(ARTIFACTS).kernel("axpy")
    streams = [torch.cuda.Stream() for _ in range(THREADS)]

    def wrong_elements(thread: int, launches: int) -> int:
        """The sums are whole numbers, and exact, so one lost or mixed-up launch shows."""
        with torch.cuda.stream(streams[thread]):
            x, y = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda")
            for i in range(launches):
                axpy(x, y, float(thread + i % 2), N)
            return int((y != launches * thread + launches // 2).sum())

    with ThreadPoolExecutor(THREADS) as pool:
        wrong = sum(pool.map(wrong_elements, range(THREADS), [5000] * THREADS))
        before, start = memory_kib(), time.perf_counter()
        wrong += sum(pool.map(wrong_elements, range(THREADS), [LAUNCHES // THREADS] * THREADS))
        host, gpu = (now - then for now, then in zip(memory_kib(), before, strict=True))
    print(f"{card()}: {LAUNCHES:,} launches in {time.perf_counter() - start:.1f} s, {wrong} wrong")
    print(f"memory grew by {host} KiB on the host and {gpu} KiB on the GPU")


if __name__ == "__main__":
    main()
