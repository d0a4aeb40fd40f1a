// The division of work, on which loader and workers must agree.

// A tile is 8 lines of a matrix; of gate_up, 4 gate lines and their 4 up lines.
template <Phase PHASE> struct Matrix {
  static constexpr bool ROUTES = PHASE == ROUTER || PHASE == GUESS;
  static constexpr int LINES = PHASE == QKV_PHASE ? QKV
                               : ROUTES           ? greater(EXPERTS, 8)
                               : PHASE == GATE_UP ? 2 * INNER
                               : PHASE == HEAD    ? VOCAB
                                                  : HIDDEN;
  static constexpr int WIDTH = PHASE == OUT || PHASE == ROUTER ? QUERIES : PHASE == DOWN ? INNER : HIDDEN;
  static constexpr bool SLOTTED = EXPERTS && PHASE == DOWN;  // Each chunk is another expert's.
  static constexpr int STEP = SLOTTED ? MLP : CHUNK;         // columns of a chunk
  static constexpr int TILES = ceil_div(LINES, 8), CHUNKS = ceil_div(WIDTH, STEP);
  static constexpr bool NORMED = PHASE != OUT && PHASE != ROUTER && PHASE != DOWN;

  // How it is stored. A stage holds PACK chunks of a tile.
  static constexpr int BITS = ROUTES || PHASE == HEAD ? 16 : WEIGHT_BITS, PACK = 16 / BITS;
  static constexpr int COLUMNS = SLOTTED ? MLP : WIDTH;
  static constexpr int STRIDE = BITS == 4 ? (COLUMNS / 8 + COLUMNS / SLICE + 3) / 4 * 16 : COLUMNS * BITS / 8;
  static constexpr int STORED_LINES =
      SLOTTED ? EXPERTS * HIDDEN : EXPERTS && PHASE == GATE_UP ? EXPERTS * 2 * MLP : LINES;

  // A block that had not followed the earlier layers' `hidden` would take the last launch's for the head's input.
  static constexpr int SHARES = lesser(lesser(TILES, BLOCKS), PHASE == HEAD ? QKV / 8 : BLOCKS);

  static inline u32 share() { return ROUTES ? BLOCKS - 1 - blockIdx.x : blockIdx.x; }  // The last attend least.
  static inline int begin() { return min(share(), SHARES) * TILES / SHARES; }
  static inline int end() { return min(share() + 1, SHARES) * TILES / SHARES; }
  static inline bool in_chunk(int offset) { return STEP == CHUNK || offset < STEP; }
  static inline bool has(int chunk, int offset) {
    return in_chunk(offset) && (WIDTH % STEP == 0 || chunk * STEP + offset < WIDTH);
  }

  // The line of the weights that has this column of the tile's i-th line.
  static inline long long line(int tile, int i, int column) {
    int line = PHASE == GATE_UP ? i / 4 * MLP + tile * 4 + i % 4 : min(tile * 8 + i, LINES - 1);
    if (EXPERTS && PHASE == GATE_UP) line += (2 * shared.experts[tile * 4 / MLP] - tile * 4 / MLP) * MLP;
    return SLOTTED ? shared.experts[column / MLP] * HIDDEN + line : line;
  }

  static inline const char* values(const void* const* matrix, int tile, int i, int column) {
    return static_cast<const char*>(matrix[0]) + line(tile, i, column) * STRIDE + column % COLUMNS * BITS / 8;
  }

  static inline const u32* scale(const void* const* matrix, int tile, int i, int column) {
    long long at = line(tile, i, column);
    int group = GROUPED ? column % COLUMNS / SLICE : 0;
    if (BITS == 4) return static_cast<const u32*>(matrix[0]) + at * (STRIDE / 4) + COLUMNS / 8 + group;
    return static_cast<const u32*>(matrix[WEIGHT_BITS == 8]) + group * STORED_LINES + at;
  }
};

// This block attends with one key head of one row, over pages split, split + SPLITS, and so on.
struct Context {
  int row, kv_head, split, position, pages;
  const int* table;  // null in a padding row, which attends to its own token and caches nothing
  int behind = 0;    // rows before this one that are its sequence's, below CHAIN: their keys are not cached yet either

  inline Context(const int* rows, const int* tables) {
    row = blockIdx.x / KV_HEADS % ROWS, kv_head = blockIdx.x % KV_HEADS, split = blockIdx.x / (KV_HEADS * ROWS);
    position = shared.lengths[row] - 1;
    pages = split < SPLITS ? ceil_div(position + 1, PAGE) : 0;
    table = rows[row * FIELDS + FIELD_LENGTH] ? tables + rows[row * FIELDS + FIELD_TABLE] : nullptr;
    for (int back = 1; back < CHAIN; back++)
      if (table && back <= row && tables + rows[(row - back) * FIELDS + FIELD_TABLE] == table) behind = back;
  }
  inline char* page(char* cache, bool values, int index) const {
    int block = table ? __ldg(table + index) : 0;
    return cache + ((long long)(values * KV_HEADS + kv_head) * CACHE_SLOTS + block * PAGE) * HEAD_BYTES;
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

// What one lane fetches for a stage. Lane l has line l % 8 of piece l / 8; pieces are chunks that are not adjacent.
// If a piece's lines are adjacent and short, CELLS is their length in cells of 16 bytes.
template <int SCALES, int CELLS = 0> struct Stage {
  const char* line;
  int bytes, pieces = 1;
  int scouted = bytes;  // Each fetch takes its time, so a scout joins a tile's short last stage to the one before.
  const u32* scales[greater(SCALES, 1)];  // entries l, l + 32 and so on
};

template <Phase PHASE, class Reader> inline void read_matrix(Reader& reader, const void* const* matrix) {
  using M = Matrix<PHASE>;
  constexpr int SCALES = M::BITS < 16 ? ceil_div(STAGE_SCALES, 32) : 0, SPAN = M::PACK * M::STEP;
  constexpr int CELLS = M::SLOTTED && M::BITS < 16 ? M::STRIDE / 16 : 0;
  int lane = threadIdx.x % 32;
  ROLLED for (int tile = M::begin(); tile < M::end(); tile++)
    ROLLED for (int column = 0; column < M::WIDTH; column += SPAN) {
      int columns = min(SPAN, M::WIDTH - column), pieces = M::SLOTTED && M::PACK > 1 ? columns / M::STEP : 1;
      Stage<SCALES, CELLS> stage{M::values(matrix, tile, lane % 8, column + min(lane / 8, pieces - 1) * M::STEP),
                                 (M::SLOTTED ? M::STEP : columns) * M::BITS / 8, pieces};
      if (int left = M::WIDTH - column; !M::SLOTTED)
        stage.scouted = (column && left < SPAN ? 0 : left < 2 * SPAN ? left : SPAN) * M::BITS / 8;
      UNROLL for (int each = 0; each < SCALES; each++) {
        // Slices beyond the matrix get some real scale too: their products are zeros, which NaN would spoil.
        int slice = each * 4 + lane / 8, offset = min(slice % SCALED_WARPS * SLICE, M::STEP - 1);
        int at = min(column + slice / SCALED_WARPS * M::STEP + offset, M::WIDTH - 1);
        stage.scales[each] = M::scale(matrix, tile, lane % 8, at);
      }
      reader.read(stage);
    }
}

template <Phase PHASE, class Reader> inline void read_plain(Reader& reader, const void* matrix) {
  read_matrix<PHASE>(reader, &matrix);
}

// Every stage before the head's, in the order in which the workers take them.
template <class Reader> inline void read_layers(Reader& reader, const Context& context, const bf16* norm) {
  for (int index = 0; index < LAYERS; index++) {
    const Layer& layer = shared.layers[index];
    if (QK_NORM) prefetch_norm(layer.qk_norm, 2 * DIM);
    prefetch_norm(layer.mlp_norm, HIDDEN);
    prefetch_norm(index + 1 < LAYERS ? shared.layers[index + 1].attention_norm : norm, HIDDEN);
    read_matrix<QKV_PHASE>(reader, layer.matrices[0]);
    if (EXPERTS) read_plain<GUESS>(reader, layer.router);
    ROLLED for (int page = context.split; page < context.pages; page += SPLITS)
      ROLLED for (int values = 0; values < 2; values++)
        reader.read(Stage<0>{context.page(layer.cache, values, page) + threadIdx.x % 8 * 8 * HEAD_BYTES,
                             8 * HEAD_BYTES});
    if (EXPERTS) read_plain<ROUTER>(reader, layer.attention_router);
    read_matrix<OUT>(reader, layer.matrices[1]);
    if (EXPERTS) {
      if (GUESSES) reader.anticipate(index);
      // A block with no part in the experts holds nobody up, so it could miss the scores.
      if (blockIdx.x < greater(Matrix<GATE_UP>::SHARES, Matrix<DOWN>::SHARES)) reader.await_routing(index);
    }
    read_matrix<GATE_UP>(reader, layer.matrices[2]);
    read_matrix<DOWN>(reader, layer.matrices[3]);
  }
}
