// The products of a mixture's experts on Hopper, in bfloat16 or FP8. It stands in for `multiply` in experts.py,
// which describes the arguments. With GROUPED, the rows of each block of 128 x 128 must have the same scale.
//
// There is one block on each multiprocessor, which takes one tile after another: up to 128 of an expert's pairs, times
// 256 rows of its weights. A loader warpgroup gathers the inputs, and has the copy engine fetch the weights. Two worker
// warpgroups have 64 pairs each. An expert's matrices are so shallow that starting and ending a tile would take much of
// the time, so the loader fills the stages of the next tile while the workers store this one.

#include "common.cuh"
#include "tensor_cores.cuh"

constexpr int PAIRS = 128, HALF = 128;  // A tile's rows are two halves. With GATED, they are gate and up.
constexpr int ACROSS = ROWS / (2 * HALF), WIDTH = GATED ? ROWS / 2 : ROWS, TILE_WIDTH = WIDTH / ACROSS;
constexpr int ROW_BYTES = DEPTH * BITS / 8, TURNS = ROW_BYTES / 128, STAGES = 4, BOX = HALF * 128;
constexpr int COUNTS = (EXPERTS + 31) / 32 * 32;
static_assert(ROWS % (2 * HALF) == 0 && ROW_BYTES % 128 == 0 && (!GROUPED || TURNS <= HALF));

struct Stage {
  char inputs[PAIRS * 128], weights[2][BOX];
};

struct Shared {
  Stage stages[STAGES];
  char results[8][16 * 128];  // These and the scales are each worker warp's own.
  float scales[8][2 * HALF];
  float input_scales[STAGES][PAIRS];  // They come with a tile's last stage.
  int sizes[COUNTS], ends[COUNTS];  // an expert's pairs, and the runs of 128 pairs up to its last
  unsigned long long filled[STAGES], drained[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) char shared_bytes[];
#define shared (*reinterpret_cast<Shared*>(shared_bytes))

// By one warp.
inline void count_runs(const int* counts) {
  int lane = threadIdx.x, before = 0;
  UNROLL for (int first = 0; first < EXPERTS; first += 32) {
    int size = first + lane < EXPERTS ? __ldcg(counts + (first + lane) * APART) : 0, runs = (size + PAIRS - 1) / PAIRS;
    UNROLL for (int step = 1; step < 32; step *= 2) runs += __shfl_up_sync(ALL, runs, step) * (lane >= step);
    shared.sizes[first + lane] = size, shared.ends[first + lane] = before + runs;
    before += __shfl_sync(ALL, runs, 31);
  }
}

// An expert's tiles are neighbours, so they run at the same time, and its weights come from memory once.
struct Tile {
  const int* pairs;
  int count, row, column;  // `row` is the first of the weights, and `column` that of the results

  inline Tile(int index, const int* lists, int tokens) {
    int run = index / ACROSS, passed = 0;
    UNROLL for (int i = 0; i < COUNTS; i += 32) passed += shared.ends[i + threadIdx.x % 32] <= run;
    int expert = __reduce_add_sync(ALL, passed), place = (run - (expert ? shared.ends[expert - 1] : 0)) * PAIRS;
    pairs = lists + expert * tokens + place, count = shared.sizes[expert] - place;
    column = index % ACROSS * TILE_WIDTH, row = expert * ROWS + column;
  }
  inline int first_row(int half) const { return row + half * (GATED ? ROWS / 2 : HALF); }
  inline int pair(int line) const { return line < count ? __ldcg(pairs + line) : 0; }
};

inline int source_of(int pair) { return GATED ? (u32)pair / ACTIVE : pair; }

// Thread t has cell t % 8 of lines t / 8, t / 8 + 16 and so on.
struct Loader {
  const char* x;
  const float* x_scales;
  const TensorMap* boxes;  // of the weights: 128 rows by 128 bytes
  u32 turn = 0;

  inline void run(const Tile& tile, long long deadline) {
    int line = threadIdx.x % 128 / 8, cell = threadIdx.x % 8, half = threadIdx.x % 128 / 64, pairs[PAIRS / 16];
    UNROLL for (int i = 0; i < PAIRS / 16; i++) pairs[i] = tile.pair(line + 16 * i);
    int scaled_pair = tile.pair(threadIdx.x % 128);
    ROLLED for (int k = 0; k < TURNS; k++, turn++) {
      Stage& stage = shared.stages[turn % STAGES];
      u32 filled = address(shared.filled + turn % STAGES), own = address(stage.inputs) + cell_in_lines(line, cell);
      await_barrier(shared.drained + turn % STAGES, (turn / STAGES + 1) & 1, deadline);
      if (threadIdx.x % 64 == 0)
        copy_box<BOX>(address(stage.weights[half]), filled, boxes, k * 1024 / BITS, tile.first_row(half));
      const char* columns = x + k * 128 + cell * 16;
      UNROLL for (int i = 0; i < PAIRS / 16; i++)
        copy_cell(own + i * 16 * 128, columns + (long long)source_of(pairs[i]) * ROW_BYTES, line + 16 * i < tile.count);
      if (BITS == 8 && k == TURNS - 1)
        copy_word(address(shared.input_scales[turn % STAGES] + threadIdx.x % 128), x_scales + source_of(scaled_pair));
      arrive_after_copies(filled);
    }
  }
};

typedef float Sums[128];
#define ALL_SUMS(s) SUMS(s), SUMS(s + 64)
#define OPERANDS                                                                                                 \
  "{" SUM_NAMES ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, "   \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
  "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, " \
  "%121, %122, %123, %124, %125, %126, %127}, %128, %129, adds, 1, 1"
#if BITS == 8
#define WGMMA "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " OPERANDS
#else
#define WGMMA "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 " OPERANDS ", 0, 0"
#endif

inline void start_product(Sums& sums, u32 inputs, u32 weights, bool adds) {
  asm volatile("wgmma.fence.sync.aligned;" : ALL_SUMS(sums)::"memory");
  UNROLL for (int k = 0; k < 4; k++)
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;" WGMMA "; }" : ALL_SUMS(sums)
                 : "l"(describe(inputs) + 2 * k), "l"(describe(weights) + 2 * k), "r"((int)(adds || k)));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until all products but the last LEFT are done.
template <int LEFT> inline void await_sums(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %128;" : ALL_SUMS(sums) : "n"(LEFT) : "memory");
}

struct Worker {
  bf16* out;
  const float* scales;
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL, threadIdx.x / 32, 0);
  u32 turn = 0;

  inline const Stage& await_stage(long long deadline) const {
    await_barrier(shared.filled + turn % STAGES, turn / STAGES & 1, deadline);
    return shared.stages[turn % STAGES];
  }
  inline void release(u32 used) const {
    if (lane == 0) arrive(address(shared.drained + used % STAGES));
  }

  // For each half, those of its rows, or with GROUPED those of its blocks.
  inline void fetch_scales(const Tile& tile) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const float *first = scales + tile.first_row(half), *own = shared.scales[warp] + half * HALF;
      if (!GROUPED) copy_cell(address(own + lane * 4), first + lane * 4);
      else UNROLL for (int k = 0; k < TURNS; k += 32)
        if (k + lane < TURNS) copy_word(address(own + k + lane), first + (k + lane) * (EXPERTS * ROWS));
    }
  }

  // No registers are left for a block's own sums. So the sums are kept in units of the scale of the block that is being
  // added, and this converts them to the next one's, or at the end to 1.
  inline void end_block(Sums& sums, int k) const {
    auto scale = [&](int half, int block) {
      return block < TURNS ? fmaxf(shared.scales[warp][half * HALF + block], 0x1p-64f) : 1;
    };
    if (k == 0) await_cells(), __syncwarp();
    float ratios[2] = {scale(0, k) / scale(0, k + 1), scale(1, k) / scale(1, k + 1)};
    await_sums<0>(sums);
    if (k < TURNS - 1) release(turn);
    UNROLL for (int i = 0; i < 128; i++) sums[i] *= ratios[i / 64];
  }

  inline void run(const Tile& tile, long long deadline) {
    if (tile.count <= warp / 4 * 64) {
      ROLLED for (int k = 0; k < TURNS; k++, turn++) await_stage(deadline), __syncwarp(), release(turn);
      return;
    }
    int pair = tile.pair(warp * 16 + lane % 16);
    if (BITS == 8) fetch_scales(tile);
    Sums sums;
    ROLLED for (int k = 0; k < TURNS; k++, turn++) {
      const Stage& stage = await_stage(deadline);
      fence_for_tensor_cores();
      start_product(sums, address(stage.inputs) + warp / 4 * 64 * 128, address(stage.weights), k > 0);
      if (GROUPED) {
        end_block(sums, k);
      } else {
        await_sums<1>(sums);
        if (k > 0) release(turn - 1);
      }
    }
    const float* own = shared.input_scales[(turn - 1) % STAGES] + warp * 16 + lane / 4;
    float input_scales[2] = {own[0], own[8]};
    await_cells(), __syncwarp();
    await_sums<0>(sums);
    release(turn - 1);
    store(sums, tile, pair, input_scales);
  }

  // Entries i and i + 1, which are neighbours in a row.
  inline float2 scaled(const Sums& sums, int i, float input_scale) const {
    if (BITS == 16) return {sums[i], sums[i + 1]};
    if (GROUPED) return {sums[i] * input_scale, sums[i + 1] * input_scale};
    float2 own = *reinterpret_cast<const float2*>(shared.scales[warp] + i / 4 * 8 + lane % 4 * 2);
    return {sums[i] * input_scale * own.x, sums[i + 1] * input_scale * own.y};
  }

  inline u32 results(const Sums& sums, int i, float input_scale) const {
    float2 first = scaled(sums, i, input_scale);
    if (!GATED) return narrow(first.x, first.y);
    float2 up = scaled(sums, i + 64, input_scale);
    return narrow(first.x / (1 + __expf(-first.x)) * up.x, first.y / (1 + __expf(-first.y)) * up.y);
  }

  // 64 columns at a time, through shared memory, so that stores are whole lines. Lane l knows the warp's pair l % 16.
  inline void store(const Sums& sums, const Tile& tile, int pair, const float (&input_scales)[2]) {
    char* lines = shared.results[warp];
    uint4* targets[4];
    UNROLL for (int i = 0; i < 4; i++)
      targets[i] = (uint4*)(out + (long long)__shfl_sync(ALL, pair, 4 * i + lane / 8) * WIDTH + tile.column) + lane % 8;
    UNROLL for (int first = 0; first < TILE_WIDTH / 8; first += 8) {
      u32 words[16];
      UNROLL for (int i = 0; i < 16; i++) words[i] = results(sums, 4 * first + 2 * i, input_scales[i % 2]);
      UNROLL for (int i = 0; i < 16; i += 4)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(address(lines) + cell_in_lines(lane % 16, i / 2 + lane / 16)),
                       "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]) : "memory");
      __syncwarp();
      UNROLL for (int i = 0; i < 4; i++) {
        uint4 cell = *reinterpret_cast<uint4*>(lines + cell_in_lines(4 * i + lane / 8, lane % 8));
        if (warp * 16 + 4 * i + lane / 8 < tile.count) targets[i][first] = cell;
      }
      __syncwarp();
    }
  }
};

template <class Role> inline void run_tiles(Role role, const int* lists, int tokens) {
  const int tiles = shared.ends[EXPERTS - 1] * ACROSS;
  ROLLED for (int index = blockIdx.x; index < tiles; index += gridDim.x)
    role.run(Tile(index, lists, tokens), clock64() + PATIENCE);
}

extern "C" __global__ void __launch_bounds__(384, 1) experts(
    bf16* out, const char* x, const float* x_scales, const float* scales, const int* counts, const int* lists,
    int tokens, const __grid_constant__ TensorMap boxes) {
  if (threadIdx.x < STAGES) init_barriers(shared.filled + threadIdx.x, shared.drained + threadIdx.x);
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
  if (threadIdx.x < 32) count_runs(counts);
  __syncthreads();
  if (threadIdx.x >= 256) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    run_tiles(Loader{x, x_scales, &boxes}, lists, tokens);
    await_cells();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    run_tiles(Worker{out, scales}, lists, tokens);
  }
}
