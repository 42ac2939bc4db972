// Lists the work items of a reverse index, for the schedule.

#include "warp.cuh"

// Cuts rows into items of at most `item_queries` queries. Each block counts the items before its
// share for itself, which saves a launch and costs little while the blocks are few. Where
// rows have many items, the blocks along y have the same rows, and take their items in turn.
template <int THREADS>
__global__ void __launch_bounds__(THREADS)
    list_work(const int* __restrict__ row_ptr, const int2* __restrict__ row_coords,
              int* __restrict__ metadata, int* __restrict__ work_count, int heads, int rows,
              int item_queries) {
  __shared__ int first_item[THREADS];
  const int all_rows = heads * rows, share = ((all_rows - 1) / (gridDim.x * THREADS) + 1) * THREADS;
  const int begin = min(i64(blockIdx.x) * share, i64(all_rows));
  const int end = min(i64(begin) + share, i64(all_rows));
  const auto length_of = [&](int i) { return row_ptr[i + i / rows + 1] - row_ptr[i + i / rows]; };
  const auto items_of = [&](int i) {
    return (unsigned(length_of(i)) + item_queries - 1) / item_queries;
  };

  int done = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < begin; i += THREADS) done += items_of(i);
  done = block_scan<THREADS>(done).total;
  for (int first = begin; first < end; first += THREADS) {
    const Scan items =
        block_scan<THREADS>(first + threadIdx.x < end ? items_of(first + threadIdx.x) : 0);
    first_item[threadIdx.x] = items.before;
    __syncthreads();
    const int first_own = blockIdx.y * THREADS + threadIdx.x;
    for (int item = first_own; item < items.total; item += gridDim.y * THREADS) {
      int owner = 0;
      for (int step = THREADS / 2; step; step /= 2)
        owner += first_item[owner + step] <= item ? step : 0;
      const int i = first + owner, row = i % rows,
                start = (item - first_item[owner]) * item_queries;
      const int2 coord = row_coords ? row_coords[row] : make_int2(0, row);
      int2* to = reinterpret_cast<int2*>(metadata + i64(done + item) * 6);
      to[0] = make_int2(i / rows, row);
      to[1] = make_int2(start, min(item_queries, length_of(i) - start));
      to[2] = coord;
    }
    done += items.total;
  }
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == 0 && threadIdx.x == 0) *work_count = done;
}
