// Causal attention for prompts on Hopper, with heads of 128 in bfloat16 and a cache of 16 or 8 bits.
//
// There is one block on each multiprocessor, which takes one head of one tile of queries after another. A loader
// warpgroup copies queries, keys and values into shared memory, widening e4m3 on the way. Two worker warpgroups have 64
// queries each. As in FlashAttention-3 (Shah et al., 2024), a worker takes the softmax of one span of keys while the
// tensor cores weigh the values of the span before.
//
// Unless WINDOW is 0, a query sees only so many keys, its own included.

#include "common.cuh"
#include "tensor_cores.cuh"

constexpr int DIM = 128, PAGE = 64, SPAN = 2 * PAGE;  // A span of keys is as long as a tile of queries.
constexpr int GROUP = HEADS / KV_HEADS, QKV = (HEADS + 2 * KV_HEADS) * DIM, HEAD_BYTES = DIM * CACHE_BITS / 8;
static_assert(TILE == SPAN);

// 128 lines of a head, as the tensor cores read them: the first 64 columns of all lines, and then the last 64.
constexpr int HALF = SPAN * 128, PANEL = 2 * HALF;
inline u32 cell_in_panel(int line, int cell) { return cell / 8 * HALF + cell_in_lines(line, cell % 8); }

enum Panel { QUERIES, KEYS, VALUES = KEYS + 2, RESULTS = VALUES + 3 };

struct Shared {
  char panels[RESULTS + 1][PANEL];
  unsigned long long filled[RESULTS], drained[RESULTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) char shared_bytes[];
#define shared (*reinterpret_cast<Shared*>(shared_bytes))

// The panels that hold one kind of operand in turn.
template <Panel FIRST, int SIZE> struct Ring {
  u32 turn = 0;

  inline int index() const { return FIRST + turn % SIZE; }
  inline u32 await(const unsigned long long* barriers, u32 lead, long long deadline) const {
    await_barrier(barriers + index(), (turn / SIZE + lead) & 1, deadline);
    return address(shared.panels[index()]);
  }
  inline u32 await_filled(long long deadline) const { return await(shared.filled, 0, deadline); }
  inline u32 await_drained(long long deadline) const { return await(shared.drained, 1, deadline); }
  inline void release() {
    if (threadIdx.x % 32 == 0) arrive(address(&shared.drained[index()]));
    turn++;
  }
};

// One head of one tile. Tiles come longest first, and the blocks take them back and forth, which evens out their work.
struct Task {
  int head, count = 0, first, position, table;  // `first` indexes the batch's tokens, and `position` is that token's

  inline Task(int round, const int* rows, const int* tiles, int tile_count) {
    int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= tile_count * HEADS) return;
    const int *tile = tiles + index / HEADS * 3, *row = rows + tile[0] * FIELDS;
    head = index % HEADS, count = tile[2], first = row[FIELD_FIRST] + tile[1], table = row[FIELD_TABLE];
    position = row[FIELD_LENGTH] - 1 - (row[FIELD_LAST] - first);
  }
  inline int length() const { return position + count; }
};

// Where a task's keys start. As a function, it changed the machine code for models without a window.
#define FIRST_SPAN(task) (WINDOW ? max(task.position + 1 - WINDOW, 0) / SPAN * SPAN : 0)

// Thread t has cell t % 16 of lines t / 16, t / 16 + 8 and so on. Lines past the end, which may be NaN, become 0.
struct Loader {
  const bf16* qkv;
  const char* cache;
  const TensorMap* boxes;  // of the cache, as lines of a head: 64 lines by 64 columns
  const int* tables;
  int slots;
  int line = threadIdx.x % 128 / 16, cell = threadIdx.x % 16;
  Ring<QUERIES, 1> queries;
  Ring<KEYS, 2> keys;
  Ring<VALUES, 3> values;

  struct Lines {
    const char* halves[2];  // this thread's first cell in each 64 lines
    int present;            // counted from this thread's first line
  };

  inline Lines cached(const Task& task, bool is_values, int start) const {
    const char* head = cache + (long long)(is_values * KV_HEADS + task.head / GROUP) * slots * HEAD_BYTES;
    Lines lines = {{}, task.length() - start - line};
    UNROLL for (int half = 0; half < 2; half++) {
      int block = __ldg(tables + task.table + min(start + half * PAGE, task.length() - 1) / PAGE);
      lines.halves[half] = head + ((long long)block * PAGE + line) * HEAD_BYTES + cell * CACHE_BITS;
    }
    return lines;
  }

  template <int STRIDE, class R> inline void copy(R& ring, const Lines& lines, long long deadline) {
    u32 target = ring.await_drained(deadline) + cell_in_panel(line, cell);
    UNROLL for (int i = 0; i < 16; i++)
      copy_cell(target + i * 1024, lines.halves[i / 8] + i % 8 * 8 * STRIDE, i * 8 < lines.present);
    arrive_after_copies(address(&shared.filled[ring.index()]));
    ring.turn++;
  }

  // A whole span, by the copy engine.
  template <class R> inline void copy_span(R& ring, const Task& task, bool is_values, int start, long long deadline) {
    int part = threadIdx.x % 128 / 32, block = __ldg(tables + task.table + start / PAGE + part % 2);  // a warp's box
    u32 target = ring.await_drained(deadline) + part / 2 * HALF + part % 2 * PAGE * 128;
    u32 filled = address(&shared.filled[ring.index()]);
    if (threadIdx.x % 32 == 0)
      copy_box<PANEL / 4>(target, filled, boxes, part / 2 * 64,
                          (is_values * KV_HEADS + task.head / GROUP) * slots + block * PAGE);
    arrive(filled);
    ring.turn++;
  }

  inline void fetch(uint2 (&codes)[16], const Lines& lines) const {
    UNROLL for (int i = 0; i < 16; i++) {
      auto source = reinterpret_cast<const uint2*>(lines.halves[i / 8] + i % 8 * 8 * HEAD_BYTES);
      codes[i] = i * 8 < lines.present ? __ldcg(source) : uint2{};
    }
  }

  template <class R> inline void widen(R& ring, const uint2 (&codes)[16], long long deadline) {
    u32 target = ring.await_drained(deadline) + cell_in_panel(line, cell);
    UNROLL for (int i = 0; i < 16; i++) {
      uint4 v = widen_columns(codes[i].x, codes[i].y);
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                   ::"r"(target + i * 1024), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
    }
    arrive(address(&shared.filled[ring.index()]));
    ring.turn++;
  }

  inline void run(const Task& task, long long deadline) {
    auto own = reinterpret_cast<const char*>(qkv + (long long)(task.first + line) * QKV + task.head * DIM + cell * 8);
    uint2 key_codes[16], value_codes[16];
    const int begin = FIRST_SPAN(task);
    if (CACHE_BITS == 8) fetch(key_codes, cached(task, false, begin)), fetch(value_codes, cached(task, true, begin));
    copy<2 * QKV>(queries, {{own, own + 64 * 2 * QKV}, task.count - line}, deadline);
    ROLLED for (int start = begin; start < task.length(); start += SPAN) {
      if (CACHE_BITS == 16 && start + SPAN <= task.length()) {
        copy_span(keys, task, false, start, deadline), copy_span(values, task, true, start, deadline);
        continue;
      }
      int next = CACHE_BITS == 8 ? start + SPAN : start;  // Codes wait in registers, so they are fetched a span ahead.
      Lines key_lines = cached(task, false, next), value_lines = cached(task, true, next);
      if (CACHE_BITS == 8) {
        widen(keys, key_codes, deadline), fetch(key_codes, key_lines);
        widen(values, value_codes, deadline), fetch(value_codes, value_lines);
      } else {
        copy<HEAD_BYTES>(keys, key_lines, deadline), copy<HEAD_BYTES>(values, value_lines, deadline);
      }
    }
  }
};

typedef float Sums[64];
#define WGMMA "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SUM_NAMES "}, "

inline void start_scores(Sums& scores, u32 queries, u32 keys) {
  asm volatile("wgmma.fence.sync.aligned;" : SUMS(scores)::"memory");
  UNROLL for (int k = 0; k < DIM / 16; k++) {
    int offset = (k / 4 * HALF + k % 4 * 32) / 16;
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;" WGMMA "%64, %65, adds, 1, 1, 0, 0; }"
                 : SUMS(scores) : "l"(describe<HALF>(queries) + offset), "l"(describe<HALF>(keys) + offset), "r"(k));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

inline void start_weighing(Sums& totals, const u32 (&shares)[32], u32 values) {
  asm volatile("wgmma.fence.sync.aligned;" : SUMS(totals)::"memory");
  UNROLL for (int k = 0; k < SPAN / 16; k++)
    asm volatile(WGMMA "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : SUMS(totals) : "r"(shares[4 * k]), "r"(shares[4 * k + 1]), "r"(shares[4 * k + 2]),
                   "r"(shares[4 * k + 3]), "l"(describe<HALF>(values) + k * 16 * 128 / 16));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until all products but the last LEFT are done.
template <int LEFT> inline void await_sums(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %64;" : SUMS(sums) : "n"(LEFT) : "memory");
}

struct Worker {
  bf16* out;
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL, threadIdx.x / 32, 0);
  Ring<QUERIES, 1> queries;
  Ring<KEYS, 2> keys;
  Ring<VALUES, 3> values;
  float peaks[2], weights[2], fades[2];  // of this lane's two rows; the weights are this lane's columns' alone

  // Turns the scores of the keys from `start` on into their shares, and says how much the earlier ones fade.
  inline void soften(Sums& scores, const Task& task, int start) {
    constexpr float SCALE = 1.4426950408889634f * 0.08838834764831845f;  // to base 2, and over the root of DIM
    if (start + SPAN > task.position + warp * 16) {
      int last = task.position + warp * 16 + lane / 4 - start - lane % 4 * 2;
      UNROLL for (int i = 0; i < 64; i++)
        if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last) scores[i] = minus_infinity();
    }
    if (WINDOW && start + WINDOW < task.position + warp * 16 + 16) {
      int behind = task.position + warp * 16 + lane / 4 - start - lane % 4 * 2 - WINDOW;
      UNROLL for (int i = 0; i < 64; i++)
        if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 <= behind) scores[i] = minus_infinity();
    }
    UNROLL for (int row = 0; row < 2; row++) {
      float peak = peaks[row];
      UNROLL for (int i = 2 * row; i < 64; i += 4) peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
      peak = max_across<4>(peak);
      fades[row] = power_of_two((peaks[row] - peak) * SCALE);
      peaks[row] = peak, weights[row] *= fades[row];
    }
    UNROLL for (int i = 0; i < 64; i++) {
      scores[i] = power_of_two(fmaf(scores[i], SCALE, -SCALE * peaks[i / 2 % 2]));
      weights[i / 2 % 2] += scores[i];
    }
  }

  // Through this warp's own lines of a panel, so that each store is a whole cell.
  inline void store(const Sums& totals, const Task& task) {
    char* panel = shared.panels[RESULTS];
    UNROLL for (int row = 0; row < 2; row++) {
      float factor = __fdividef(1, sum_across<4>(weights[row]));
      UNROLL for (int cell = 0; cell < 16; cell++)
        *reinterpret_cast<u32*>(panel + cell_in_panel(warp * 16 + row * 8 + lane / 4, cell) + lane % 4 * 4) =
            narrow(totals[4 * cell + 2 * row] * factor, totals[4 * cell + 2 * row + 1] * factor);
    }
    __syncwarp();
    UNROLL for (int i = 0; i < 8; i++) {
      int line = warp * 16 + 2 * i + lane / 16;
      uint4* target = reinterpret_cast<uint4*>(out + ((long long)(task.first + line) * HEADS + task.head) * DIM);
      if (line < task.count) target[lane % 16] = *reinterpret_cast<uint4*>(panel + cell_in_panel(line, lane % 16));
    }
    __syncwarp();
  }

  inline void run(const Task& task, long long deadline) {
    Sums scores, totals = {};
    u32 shares[32];
    auto keep_shares = [&] {
      UNROLL for (int i = 0; i < 32; i++) shares[i] = narrow(scores[2 * i], scores[2 * i + 1]);
    };
    // With a window, a query may see nothing of the first span, and its peak must still be finite.
    UNROLL for (int row = 0; row < 2; row++) peaks[row] = WINDOW ? -1e30f : minus_infinity(), weights[row] = 0;
    u32 own = queries.await_filled(deadline) + warp / 4 * 64 * 128, first_keys = keys.await_filled(deadline);
    fence_for_tensor_cores();
    start_scores(scores, own, first_keys);
    await_sums<0>(scores);
    keys.release();
    soften(scores, task, FIRST_SPAN(task));
    keep_shares();
    ROLLED for (int start = FIRST_SPAN(task) + SPAN; start < task.length(); start += SPAN) {
      u32 earlier_values = values.await_filled(deadline), next_keys = keys.await_filled(deadline);
      fence_for_tensor_cores();
      start_scores(scores, own, next_keys);
      start_weighing(totals, shares, earlier_values);
      await_sums<1>(scores);
      keys.release();
      soften(scores, task, start);
      // This wait is over already. It ends the basic block, in which ptxas would move the softmax past the next wait.
      asm volatile("" : SUMS(scores));
      values.await_filled(deadline);
      await_sums<0>(totals);
      values.release();
      UNROLL for (int i = 0; i < 64; i++) totals[i] *= fades[i / 2 % 2];
      keep_shares();
    }
    queries.release();
    u32 last_values = values.await_filled(deadline);
    fence_for_tensor_cores();
    start_weighing(totals, shares, last_values);
    await_sums<0>(totals);
    values.release();
    store(totals, task);
  }
};

template <class Role> inline void run_tasks(Role role, const int* rows, const int* tiles, int tile_count) {
  Task task(0, rows, tiles, tile_count);
  ROLLED for (int round = 1; task.count; round++) {  // Padding comes last.
    Task next(round, rows, tiles, tile_count);
    role.run(task, clock64() + PATIENCE);
    task = next;
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) prefill(
    bf16* out, const bf16* qkv, const char* cache, const int* rows, const int* tiles, const int* tables, int tile_count,
    int slots, const __grid_constant__ TensorMap boxes) {
  if (threadIdx.x < RESULTS) init_barriers(&shared.filled[threadIdx.x], &shared.drained[threadIdx.x]);
  __syncthreads();
  if (threadIdx.x >= 256) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CACHE_BITS == 8 ? 104 : 56));
    run_tasks(Loader{qkv, cache, &boxes, tables, slots}, rows, tiles, tile_count);
    await_cells();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CACHE_BITS == 8 ? 200 : 224));
    run_tasks(Worker{out}, rows, tiles, tile_count);
  }
}
