// The reverse index, as a stable counting sort of each head's picks by row.
//
// `count_digits` counts each chunk of picks, `scan_chunks` sums the counts along the chunks, and
// `scatter` ranks a chunk in shared memory and writes it out in runs. No position depends on the
// order of atomics. With more rows than one pass has DIGITS, passes sort by one digit each, from
// the lowest. Several requests need `number_rows` first, and `list_work` makes the schedule.
//
// Each entry is a template, so that a build compiles only its own.

#include "waves.cuh"

constexpr int NO_START = 0x7fffffff;

// Which request a query is of, and which row a pick is. With one request there are no tables.
struct Requests {
  const int *cu_seqlens_q, *cu_seqlens_k, *request_of, *row_table;
  int block_size, rows, table_size;

  __device__ int blocks(int request) const {
    const int length = cu_seqlens_k[request + 1] - cu_seqlens_k[request];
    return length > 0 ? (length - 1) / block_size + 1 : 0;
  }
  __device__ i64 table_start(int request) const {
    return i64(cu_seqlens_k[request] / block_size) + request;
  }
  __device__ int query_in_request(int query) const {
    return request_of ? query - cu_seqlens_q[request_of[query]] : query;
  }
  // Negative for a pick that is skipped or dropped.
  __device__ int row(int query, int pick) const {
    const int request = request_of ? request_of[query] : query < cu_seqlens_q[1] ? 0 : -1;
    if (request < 0 || unsigned(pick) >= unsigned(min(blocks(request), rows))) return -1;
    if (!request_of) return pick;
    const i64 at = table_start(request) + pick;
    return at >= 0 && at < table_size ? row_table[at] : -1;
  }
};

// One block's share of a pass: a chunk of one head's picks, or of the rows that a pass sorted.
struct Chunk {
  Requests requests;
  const int* source;
  bool of_picks;
  int topk, shift, mask, head, first, length;

  __device__ Chunk(Requests requests, const int* picks, const int* sorted_rows, int entries,
                   int topk, int span, int shift, int mask, int number)
      : requests(requests), of_picks(!sorted_rows), topk(topk), shift(shift), mask(mask) {
    const int chunks = (entries - 1) / span + 1;
    head = number / chunks, first = number % chunks * span;
    length = min(span, entries - first);
    source = (of_picks ? picks : sorted_rows) + i64(head) * entries + first;
  }
  __device__ int query(int i) const { return unsigned(first + i) / unsigned(topk); }
  __device__ int row(int i, int value) const {
    return of_picks && value >= 0 ? requests.row(query(i), value) : value;
  }
  // The digit of each entry start + i * step, or a negative number where there is none. Entries
  // that are read for the `last_time` leave their room in L2 to the result.
  template <int COUNT>
  __device__ __forceinline__ void read_digits(int start, int step, bool last_time,
                                              int (&digits)[COUNT]) const {
    const bool plain = !of_picks || !requests.request_of;
    int end = length;
    unsigned limit = requests.rows;
    if (of_picks && plain) {
      end = max(min(i64(length), i64(requests.cu_seqlens_q[1]) * topk - first), i64(0));
      limit = min(requests.blocks(0), requests.rows);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int* at = source + start + i * step;
      digits[i] = i * step >= end - start ? -1 : last_time ? __ldcs(at) : *at;
    }
    if (!plain) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) digits[i] = row(start + i * step, digits[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      digits[i] = unsigned(digits[i]) < limit ? digits[i] >> shift & mask : -1;
  }
};

// Rows go by block and then by request. A wave numbers the rows of one block.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) number_rows(
    const int* cu_seqlens_q, const int* cu_seqlens_k, int* request_of, int* row_table,
    int2* row_names, int batch, int queries, int block_size, int rows, int table_size) {
  const Requests requests = {cu_seqlens_q, cu_seqlens_k, nullptr, nullptr, block_size};
  const int thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
  for (i64 query = thread; query < queries; query += threads) {
    int request = 0;
    for (int above = batch + 1; above - request > 1;) {
      const int middle = request + (above - request) / 2;
      (cu_seqlens_q[middle] <= query ? request : above) = middle;
    }
    request_of[query] = request < batch ? request : -1;
  }
  for (i64 block = thread / WAVE; block < rows; block += threads / WAVE) {
    int row = 0, longest = 0;
    for (int request = this_lane(); request < batch; request += WAVE) {
      row += min(requests.blocks(request), int(block));
      longest = max(longest, requests.blocks(request));
    }
    if (!vote(longest > block)) break;
    row = __reduce_add_sync(ALL_LANES, row);
    for (int first = 0; first < batch; first += WAVE) {
      const int request = first + this_lane();
      const bool has = request < batch && requests.blocks(request) > block;
      const Lanes having = vote(has);
      if (has) {
        const int mine = row + count_below(having);
        const i64 at = requests.table_start(request) + block;
        if (at >= 0 && at < table_size) row_table[at] = mine < rows ? mine : -1;
        if (row_names && mine < rows) row_names[mine] = make_int2(request, block);
      }
      row += count_of(having);
    }
  }
}

// `counts` is [head, chunk, digit].
template <int THREADS>
__global__ void __launch_bounds__(THREADS) count_digits(
    const int* picks, const int* sorted_rows, const int* cu_seqlens_q, const int* cu_seqlens_k,
    const int* request_of, const int* row_table, int heads, int entries, int topk, int block_size,
    int rows, int table_size, int span, int shift, int mask, int digits, int* counts) {
  extern __shared__ int tally[];
  const Chunk chunk({cu_seqlens_q, cu_seqlens_k, request_of, row_table, block_size, rows, table_size},
                    picks, sorted_rows, entries, topk, span, shift, mask, blockIdx.x);
  for (int digit = threadIdx.x; digit < digits; digit += blockDim.x) tally[digit] = 0;
  __syncthreads();
  int read[8];
  for (int start = threadIdx.x; start < chunk.length; start += 8 * blockDim.x) {
    chunk.read_digits(start, blockDim.x, false, read);
#pragma unroll
    for (int digit : read)
      if (digit >= 0) atomicAdd(tally + digit, 1);
  }
  __syncthreads();
  for (int digit = threadIdx.x; digit < digits; digit += blockDim.x)
    counts[i64(blockIdx.x) * digits + digit] = tally[digit];
}

// Each count becomes the sum of those of earlier chunks. A block has WIDTH digits of one head.
template <int THREADS, int WIDTH>
__global__ void __launch_bounds__(THREADS) scan_chunks(
    int* __restrict__ counts, int* __restrict__ totals, int heads, int chunks, int digits) {
  constexpr int PARTS = THREADS / WIDTH, BATCH = 8;
  __shared__ int sums[PARTS][WIDTH];
  const int tiles = (digits - 1) / WIDTH + 1;
  const int part = threadIdx.x / WIDTH, column = threadIdx.x % WIDTH;
  const int head = blockIdx.x / tiles, digit = blockIdx.x % tiles * WIDTH + column;
  const int share = (chunks - 1) / PARTS + 1, first = part * share;
  const int length = digit < digits ? min(share, chunks - first) : 0;
  int* mine = counts + (i64(head) * chunks + first) * digits + digit;
  int sum = 0;
#pragma unroll BATCH
  for (int i = 0; i < length; i++) sum += mine[i64(i) * digits];
  sums[part][column] = sum;
  __syncthreads();
  int before = 0;
  for (int earlier = 0; earlier < part; earlier++) before += sums[earlier][column];
  if (part == PARTS - 1 && digit < digits) totals[i64(head) * digits + digit] = before + sum;
  for (int start = 0; start < length; start += BATCH) {
    int read[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) read[i] = start + i < length ? mine[i64(start + i) * digits] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (start + i < length) mine[i64(start + i) * digits] = before;
      before += read[i];
    }
  }
}

// The lanes that are `present` with this lane's digit. A ballot a bit costs the same for any data.
template <int DIGITS>
__device__ __forceinline__ Lanes peers_of(int digit, Lanes present) {
#pragma unroll
  for (int bit = 0; 1 << bit < DIGITS; bit++) {
    const int spread = int(unsigned(digit) << (31 - bit)) >> 31;
    present &= ~(vote(spread < 0) ^ Lanes(spread));
  }
  return present;
}

// How many of the bits from `begin` up to `end` are set.
__device__ inline int count_bits(const Lanes* bits, unsigned begin, unsigned end) {
  int count = -count_of(bits[begin / WAVE] & ((Lanes(1) << begin % WAVE) - 1));
#pragma unroll 1
  for (unsigned word = begin / WAVE; word < end / WAVE; word++) count += count_of(bits[word]);
  return count + count_of(bits[end / WAVE] & ((Lanes(1) << end % WAVE) - 1));
}

// A value is a query, with its slot in the top byte when there is a schedule. A pass that is not
// the last writes rows and values. Of several passes, the last notes where each row starts.
template <int THREADS, int ITEMS, int DIGITS, int RESIDENT>
__global__ void __launch_bounds__(THREADS, RESIDENT) scatter(
    const int* picks, const int* sorted_rows, const int* cu_seqlens_q, const int* cu_seqlens_k,
    const int* request_of, const int* row_table, int heads, int entries, int topk, int block_size,
    int rows, int table_size, int span, int shift, int mask, int digits,
    const int* __restrict__ counts, const int* __restrict__ totals,
    const int* __restrict__ sorted_values, int* __restrict__ rows_out, int* __restrict__ values_out,
    int* __restrict__ queries_out, int* __restrict__ row_ptr, int* __restrict__ split_counts) {
  constexpr int WAVES = THREADS / WAVE, PAIRS = DIGITS / THREADS / 2;
  constexpr int BATCH = ITEMS < 24 ? ITEMS : 24;  // of loads in flight
  static_assert(DIGITS % (2 * THREADS) == 0 && ITEMS % BATCH == 0 && THREADS * ITEMS < 1 << 16);
  // First each wave's counts of each digit, in 16 bits, and then the chunk in order. After those
  // come the items. In registers, they would need code that is too long for the instruction cache.
  extern __shared__ unsigned memory[];
  __shared__ int offsets[DIGITS];  // from a place in the ordered chunk to one in the result
  __shared__ Lanes kept[WAVES * ITEMS + 1];

  const int number = gridDim.x - 1 - blockIdx.x;  // what was counted last is still in L2
  const Chunk chunk({cu_seqlens_q, cu_seqlens_k, request_of, row_table, block_size, rows, table_size},
                    picks, sorted_rows, entries, topk, span, shift, mask, number);
  const bool only_pass = chunk.of_picks && !rows_out;
  const int start = this_wave() * WAVE * ITEMS + this_lane();
  int* const items = reinterpret_cast<int*>(memory) + max(WAVES * DIGITS / 2, THREADS * ITEMS);
  const auto item = [&](int i) -> int& { return items[start + i * WAVE]; };
  const int first_digit = 2 * PAIRS * threadIdx.x;
  int overall[2 * PAIRS], earlier[2 * PAIRS];
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; i++) {
    const bool used = first_digit + i < digits;
    overall[i] = used ? totals[i64(chunk.head) * digits + first_digit + i] : 0;
    earlier[i] = used ? counts[i64(number) * digits + first_digit + i] : 0;
  }
#pragma unroll 1
  for (int first = 0; first < ITEMS; first += BATCH) {
    int read[BATCH];
    chunk.read_digits(start + first * WAVE, WAVE, only_pass, read);
#pragma unroll
    for (int i = 0; i < BATCH; i++) item(first + i) = read[i];
  }

  unsigned* wave_memory = memory + this_wave() * (DIGITS / 2);
  unsigned short* seen = reinterpret_cast<unsigned short*>(wave_memory);
#pragma unroll
  for (int i = 0; i < DIGITS / 2; i += WAVE) wave_memory[i + this_lane()] = 0;
  if (threadIdx.x == 0) kept[WAVES * ITEMS] = 0;
  __syncwarp();
#pragma unroll 4
  for (int i = 0; i < ITEMS; i++) {
    const int digit = item(i);
    const Lanes present = vote(digit >= 0);
    if (this_lane() == 0) kept[this_wave() * ITEMS + i] = present;
    // The order of the atomics shows only where lanes share a digit, and those are ranked again.
    const int counter = max(digit, 0), shift = counter % 2 * 16;
    int rank = atomicAdd(wave_memory + counter / 2, unsigned(digit >= 0) << shift) >> shift & 0xffff;
    __syncwarp();
    const int after = seen[counter];
    __syncwarp();
    if (vote(digit >= 0 && after - rank > 1)) {
      const Lanes peers = peers_of<DIGITS>(digit, present);
      rank = (after - count_of(peers) + count_below(peers)) & 0xffff;
    }
    item(i) = digit << 16 | rank;
  }
  __syncthreads();

  // A thread has PAIRS words of counts, and adds both halves of one at once.
  unsigned* column = memory + PAIRS * threadIdx.x;
  unsigned pairs[PAIRS] = {};
  int here_sum = 0, overall_sum = 0;
#pragma unroll
  for (int count : overall) overall_sum += count;
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
#pragma unroll
    for (int wave = 0; wave < WAVES; wave++) pairs[i] += column[wave * (DIGITS / 2) + i];
    here_sum += (pairs[i] & 0xffff) + (pairs[i] >> 16);
  }
  const Scan here = block_scan<THREADS>(here_sum), all = block_scan<THREADS>(overall_sum);
  int* head_row_ptr = row_ptr + chunk.head * (rows + i64(1));
  int place = here.before, row_start = all.before;
#pragma unroll
  for (int i = 0; i < PAIRS; i++) {
    unsigned places = place | (place + (pairs[i] & 0xffff)) << 16;
#pragma unroll
    for (int wave = 0; wave < WAVES; wave++) {
      const unsigned count = column[wave * (DIGITS / 2) + i];
      column[wave * (DIGITS / 2) + i] = places;
      places += count;
    }
#pragma unroll
    for (int j = 2 * i; j < 2 * i + 2; j++) {
      offsets[first_digit + j] = row_start + earlier[j] - place;
      if (only_pass && chunk.first == 0 && first_digit + j < rows)
        head_row_ptr[first_digit + j] = row_start;
      place += pairs[i] >> 16 * (j % 2) & 0xffff, row_start += overall[j];
    }
  }
  if (chunk.first == 0 && threadIdx.x == 0 && !rows_out) head_row_ptr[rows] = all.total;
  __syncthreads();
#pragma unroll 8
  for (int i = 0; i < ITEMS; i++) item(i) += item(i) >= 0 ? seen[item(i) >> 16] : 0;
  __syncthreads();
#pragma unroll 8
  for (int i = 0; i < ITEMS; i++)
    if (item(i) >= 0) memory[item(i) & 0xffff] = (item(i) & ~0xffff) | (start + i * WAVE);
  __syncthreads();

  const i64 base = i64(chunk.head) * entries;
  const auto write_each = [&](auto write) {
#pragma unroll 4
    for (int i = threadIdx.x; i < here.total; i += THREADS)
      write(i, int(memory[i] & 0xffff), offsets[memory[i] >> 16] + i);
  };
  const auto value_of_pick = [&](int i) {
    // With a schedule, a chunk holds whole queries.
    const int query = chunk.query(i), begin = query * topk - chunk.first;
    int slot = 0;
    if (split_counts) slot = here.total == chunk.length ? i - begin : count_bits(kept, begin, i);
    return chunk.requests.query_in_request(query) | slot << 24;
  };
  const auto write_result = [&](int to, int value) {
    queries_out[base + to] = values_out ? value & 0xffffff : value;
    if (values_out) values_out[base + to] = value;
  };
  if (only_pass && !request_of && !split_counts) {
    write_each([&](int, int i, int to) { queries_out[base + to] = chunk.query(i); });
  } else if (only_pass) {
    write_each([&](int, int i, int to) { write_result(to, value_of_pick(i)); });
  } else if (rows_out) {
    write_each([&](int, int i, int to) {
      rows_out[base + to] = chunk.row(i, chunk.source[i]);
      values_out[base + to] =
          chunk.of_picks ? value_of_pick(i) : sorted_values[base + chunk.first + i];
    });
  } else {
    write_each([&](int at, int i, int to) {
      write_result(to, sorted_values[base + chunk.first + i]);
      const int row = chunk.source[i];
      if (at == 0 || row != chunk.source[memory[at - 1] & 0xffff]) atomicMin(head_row_ptr + row, to);
    });
  }

  for (int i = max(all.total - chunk.first, 0) + threadIdx.x; i < chunk.length; i += THREADS) {
    (rows_out ? rows_out : queries_out)[base + chunk.first + i] = -1;
    if (values_out) values_out[base + chunk.first + i] = -1;
  }
  if (split_counts && chunk.of_picks)
    for (int i = threadIdx.x * topk; i < chunk.length; i += THREADS * topk)
      split_counts[i64(chunk.query(i)) * heads + chunk.head] =
          here.total == chunk.length ? topk : count_bits(kept, i, i + topk);
}

// After several passes, an empty row has NO_START. It starts where the next row does.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) start_empty_rows(int* row_ptr, int heads, int rows) {
  __shared__ int least[THREADS];
  int* starts = row_ptr + blockIdx.x * (rows + i64(1));
  const int share = rows / THREADS + 1;
  const int begin = min(i64(share) * threadIdx.x, i64(rows) + 1);
  const int end = min(i64(begin) + share, i64(rows) + 1);
  int next = NO_START;
  for (int row = begin; row < end; row++) next = min(next, starts[row]);
  least[threadIdx.x] = next;
  __syncthreads();
  next = NO_START;
  for (int later = threadIdx.x + 1; later < THREADS && next == NO_START; later++) next = least[later];
  for (int row = end - 1; row >= begin; row--) starts[row] = next = min(next, starts[row]);
}

// Cuts rows into items of at most `target` queries. Each block counts the items before its share
// for itself, which saves a launch and costs little while the blocks are few.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) list_work(
    const int* __restrict__ row_ptr, const int2* __restrict__ row_names, int* __restrict__ metadata,
    int* __restrict__ work_count, int heads, int rows, int target) {
  __shared__ int first_item[THREADS];
  const int all_rows = heads * rows, share = ((all_rows - 1) / (gridDim.x * THREADS) + 1) * THREADS;
  const int begin = min(i64(blockIdx.x) * share, i64(all_rows));
  const int end = min(i64(begin) + share, i64(all_rows));
  const auto length_of = [&](int i) { return row_ptr[i + i / rows + 1] - row_ptr[i + i / rows]; };
  const auto items_of = [&](int i) { return (unsigned(length_of(i)) + target - 1) / target; };

  int done = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < begin; i += THREADS) done += items_of(i);
  done = block_scan<THREADS>(done).total;
  for (int first = begin; first < end; first += THREADS) {
    const Scan items =
        block_scan<THREADS>(first + threadIdx.x < end ? items_of(first + threadIdx.x) : 0);
    first_item[threadIdx.x] = items.before;
    __syncthreads();
    for (int item = threadIdx.x; item < items.total; item += THREADS) {
      int owner = 0;
      for (int step = THREADS / 2; step; step /= 2)
        owner += first_item[owner + step] <= item ? step : 0;
      const int i = first + owner, row = i % rows, start = (item - first_item[owner]) * target;
      const int2 name = row_names ? row_names[row] : make_int2(0, row);
      int2* to = reinterpret_cast<int2*>(metadata + i64(done + item) * 6);
      to[0] = make_int2(i / rows, row);
      to[1] = make_int2(start, min(target, length_of(i) - start));
      to[2] = name;
    }
    done += items.total;
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) *work_count = done;
}
