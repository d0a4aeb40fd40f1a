// The division of work, on which loader and workers must agree.

// A tile is 8 lines of a matrix; of gate_up, 4 gate lines and their 4 up lines.
template <Phase PHASE> struct Matrix {
  static constexpr int LINES = PHASE == QKV_PHASE ? QKV
                               : PHASE == ROUTER  ? greater(EXPERTS, 8)
                               : PHASE == GATE_UP ? 2 * INNER
                               : PHASE == HEAD    ? VOCAB
                                                  : HIDDEN;
  static constexpr int WIDTH = PHASE == OUT ? QUERIES : PHASE == DOWN ? INNER : HIDDEN;
  static constexpr int STEP = EXPERTS && PHASE == DOWN ? MLP : CHUNK;  // columns of a stage, which has one expert's
  static constexpr int TILES = ceil_div(LINES, 8), CHUNKS = ceil_div(WIDTH, STEP);
  static constexpr bool NORMED = PHASE != OUT && PHASE != DOWN;

  // A block that had not followed the earlier layers' `hidden` would take the last launch's for the head's input.
  static constexpr int SHARES = lesser(lesser(TILES, BLOCKS), PHASE == HEAD ? QKV / 8 : BLOCKS);

  static inline int begin() { return min(blockIdx.x, SHARES) * TILES / SHARES; }
  static inline int end() { return min(blockIdx.x + 1, SHARES) * TILES / SHARES; }
  static inline bool in_stage(int offset) { return STEP == CHUNK || offset < STEP; }

  // Where a column of the tile's i-th line lies in the weights.
  static inline long long offset(int tile, int i, int column) {
    int line = PHASE == GATE_UP ? i / 4 * MLP + tile * 4 + i % 4 : min(tile * 8 + i, LINES - 1);
    if (EXPERTS && PHASE == GATE_UP) line += (2 * shared.experts[tile * 4 / MLP] - tile * 4 / MLP) * MLP;
    if (EXPERTS && PHASE == DOWN) return ((long long)shared.experts[column / MLP] * HIDDEN + line) * MLP;
    return (long long)line * WIDTH + column;
  }
};

// This block attends with one key head of one row, over pages split, split + SPLITS, and so on.
struct Context {
  int row, kv_head, split, position, pages;
  const int* table;  // null in a padding row, which attends to its own token and caches nothing

  inline Context(const int* rows, const int* tables) {
    row = blockIdx.x / KV_HEADS % ROWS, kv_head = blockIdx.x % KV_HEADS, split = blockIdx.x / (KV_HEADS * ROWS);
    position = shared.lengths[row] - 1;
    pages = split < SPLITS ? ceil_div(position + 1, PAGE) : 0;
    table = rows[row * FIELDS + FIELD_LENGTH] ? tables + rows[row * FIELDS + FIELD_TABLE] : nullptr;
  }
  inline bf16* page(bf16* cache, bool values, int index) const {
    int block = table ? __ldg(table + index) : 0;
    return cache + ((long long)(values * KV_HEADS + kv_head) * CACHE_SLOTS + block * PAGE) * DIM;
  }
};

struct Cursor {
  int stage = 0;
  u32 parity = 0;

  inline void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Workers read the norms' weights straight from global memory, and must find them in the L2 cache.
inline void prefetch_norm(const bf16* weights, int count) {
  int at = (threadIdx.x % 32 * BLOCKS + blockIdx.x) * 16;
  if (at < count) asm volatile("prefetch.global.L2 [%0];" ::"l"(weights + at));
}

template <Phase PHASE, class Reader> inline void read_matrix(Reader& reader, const bf16* weights) {
  using M = Matrix<PHASE>;
  ROLLED for (int tile = M::begin(); tile < M::end(); tile++)
    ROLLED for (int column = 0; column < M::WIDTH; column += M::STEP)
      reader.read(weights + M::offset(tile, threadIdx.x % 8, column), 2 * min(M::STEP, M::WIDTH - column));
}

// Every stage before the head's, in the order in which the workers take them. Lanes 0 to 7 each name one line.
template <class Reader> inline void read_layers(Reader& reader, const Context& context, const bf16* norm) {
  for (int index = 0; index < LAYERS; index++) {
    const Layer& layer = shared.layers[index];
    if (QK_NORM) prefetch_norm(layer.qk_norm, 2 * DIM);
    prefetch_norm(layer.mlp_norm, HIDDEN);
    prefetch_norm(index + 1 < LAYERS ? shared.layers[index + 1].attention_norm : norm, HIDDEN);
    read_matrix<QKV_PHASE>(reader, layer.qkv);
    ROLLED for (int page = context.split; page < context.pages; page += SPLITS)
      ROLLED for (int values = 0; values < 2; values++)
        reader.read(context.page(layer.cache, values, page) + threadIdx.x % 8 * 8 * DIM, 2 * 8 * DIM);
    read_matrix<OUT>(reader, layer.out);
    if (EXPERTS) {
      read_matrix<ROUTER>(reader, layer.router);
      // A block with no part in the experts holds nobody up, so it could miss the scores.
      if (blockIdx.x < greater(Matrix<GATE_UP>::SHARES, Matrix<DOWN>::SHARES)) reader.await_routing(index);
    }
    read_matrix<GATE_UP>(reader, layer.gate_up);
    read_matrix<DOWN>(reader, layer.down);
  }
}
