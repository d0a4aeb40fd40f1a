// Sizes, and the layout of global and shared memory.

constexpr int WARPS = 8, WORKERS = 32 * WARPS;
constexpr int LOADERS = 2;  // warps; one starts its copies too slowly to make up for a wait
constexpr int SLICE = 128, CHUNK = WARPS * SLICE;  // columns of a stage: for one warp, and in all
constexpr int PITCH = 2 * CHUNK + 16;              // bytes; the padding puts a stage's 8 lines in different banks
static_assert(PAGE == 64);                         // tokens in a cache block: its keys are one stage, its values one
constexpr int GROUP = HEADS / KV_HEADS, QUERIES = HEADS * DIM, QKV = QUERIES + 2 * KV_HEADS * DIM;

__device__ constexpr int lesser(int a, int b) { return a < b ? a : b; }
__device__ constexpr int greater(int a, int b) { return a > b ? a : b; }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int SPLITS = lesser(MAX_SPLITS, BLOCKS / (ROWS * KV_HEADS));  // blocks that share one head's context
constexpr int BUNCH = lesser(8, 32 / ROWS);                             // tiles whose sums the workers finish at once

constexpr int SLOTS = EXPERTS ? ROWS * ACTIVE : 1, INNER = SLOTS * MLP;  // see routing.cuh
constexpr int RIVALS = RENORMALIZE ? ACTIVE : EXPERTS;                  // the experts in the softmax
// A scout waits for a guess until its loader has the real scores, so every block must have a part in DOWN.
constexpr bool GUESSES = GUESS_PAUSE && EXPERTS && ROWS == 1 && HIDDEN / 8 >= BLOCKS;

enum Phase { QKV_PHASE, ATTENTION, MERGE, OUT, ROUTER, GATE_UP, DOWN, HEAD, GUESS, PHASES };

// A stage of a quantized matrix holds several chunks, and comes with their scales: [chunk][warp, if GROUPED][line].
constexpr int SCALED_WARPS = GROUPED ? WARPS : 1;
constexpr int STAGE_SCALES = WEIGHT_BITS < 16 ? 16 / WEIGHT_BITS * SCALED_WARPS * 8 : 0;
constexpr int FILLERS = LOADERS * (STAGE_SCALES ? 33 : 1);  // arrivals: for the lines, and each lane's scales
constexpr int HEAD_BYTES = DIM * CACHE_BITS / 8;

struct Layer {
  const bf16 *attention_norm, *qk_norm, *mlp_norm, *router, *attention_router;
  const void* matrices[4][WEIGHT_BITS == 8 ? 2 : 1];  // qkv, out, gate_up and down: their values, and FP8's scales
  char* cache;
};

struct Mail {
  u32 qkv[ROWS][QKV];
  u32 partial[ROWS][HEADS][MAX_SPLITS][DIM + 8];  // weighted values, then (peak, weight) twice
  u32 attended[ROWS][QUERIES];
  u32 middle[ROWS][HIDDEN];
  u32 scores[ROWS][greater(EXPERTS, 4)];
  u32 guesses[greater(EXPERTS, 4)];
  u32 gated[ROWS][INNER];
  u32 hidden[ROWS][HIDDEN];
};

struct Scratch {
  alignas(16) bf16 x[ROWS][greater(greater(HIDDEN, INNER), QUERIES) + 16];  // in a phase, each warp has its own slices
  alignas(16) bf16 heads[GROUP + 2 * CHAIN][DIM + 8];  // the new token's queries, key and value; see Context::behind
  alignas(16) float sums[2][WARPS][BUNCH][ROWS][8];
  alignas(16) float scores[2][8][PAGE + 8];
  alignas(16) float squares[ROWS][WARPS];
  float residual[ceil_div(HIDDEN / 8, BLOCKS)][ROWS][8];  // the columns that this block adds to
  Layer layers[LAYERS];
  int tokens[ROWS], lengths[ROWS];
  volatile int started;  // stages, by the loader
  volatile int routed;   // layers
  volatile int experts[SLOTS];
  float chosen_gaps[SLOTS], gaps[ROWS][greater(RIVALS, 1)];  // scores less the best one
  u32 cycles[PHASES][2];
};

constexpr int STAGES = (SHARED_BYTES - sizeof(Scratch) - 32) / (8 * PITCH + 4 * STAGE_SCALES + 16);
static_assert(STAGES > 3, "the activations leave too little shared memory for the ring");

struct Shared : Scratch {
  unsigned long long filled[STAGES], drained[STAGES];
  alignas(8) u32 scales[greater(STAGES * STAGE_SCALES, 1)];
  alignas(16) char ring[STAGES][8][PITCH];
};

extern __shared__ __align__(128) char shared_bytes[];
#define shared (*reinterpret_cast<Shared*>(shared_bytes))
