// The loader and scout warps.

// What is read once should not push the mail out of the L2 cache.
#define READ_ONCE(instruction) \
  "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;" instruction "}"

struct Loader {
  long long deadline;
  const Mail* mail;
  int own;  // Every LOADERS-th line of a stage, from this one on.
  Cursor next, oldest;
  int started = 0;                            // stages
  int spare = lesser(IN_FLIGHT, STAGES - 2);  // More in flight would make the workers' polls queue behind them.

  template <int SCALES, int CELLS> inline void read(const Stage<SCALES, CELLS>& stage) {
    shared.started = ++started;
    if (spare) {
      spare--;
    } else {
      await_barrier(&shared.filled[oldest.stage], oldest.parity, deadline);
      oldest.advance();
    }
    await_barrier(&shared.drained[next.stage], next.parity ^ 1, deadline);
    u32 filled = address(&shared.filled[next.stage]), lane = threadIdx.x % 32;
    u32 line = address(shared.ring[next.stage][lane % 8]) + lane / 8 * (CHUNK * WEIGHT_BITS / 8);
    if (lane == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   ::"r"(filled), "r"(CELLS ? 0 : ceil_div(8 * stage.pieces - own, LOADERS) * stage.bytes) : "memory");
    __syncwarp();
    if (CELLS) copy_cells<greater(CELLS, 1)>(stage.line, stage.pieces);
    else if (lane < 8 * stage.pieces && lane % LOADERS == own)
      asm volatile(READ_ONCE("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                             "[%0], [%1], %2, [%3], once;")
                   ::"r"(line), "l"(stage.line), "r"(stage.bytes), "r"(filled) : "memory");
    UNROLL for (int each = 0; each < SCALES; each++)
      if (each * 32 + lane < STAGE_SCALES && each % LOADERS == own)
        copy_word(address(&shared.scales[next.stage * STAGE_SCALES + each * 32 + lane]), stage.scales[each]);
    if (STAGE_SCALES) arrive_after_copies(filled);
    next.advance();
  }

  // Bulk copies start one after the other, too slowly for lines this short.
  template <int CELLS> inline void copy_cells(const char* line, int pieces) const {
    ROLLED for (int piece = own; piece < pieces; piece += LOADERS) {
      auto source = reinterpret_cast<const char*>(__shfl_sync(ALL, reinterpret_cast<long long>(line), piece * 8));
      u32 target = address(shared.ring[next.stage]) + piece * (CHUNK * WEIGHT_BITS / 8);
      UNROLL for (int first = 0; first < 8 * CELLS; first += 32)
        if (int cell = first + threadIdx.x % 32; cell < 8 * CELLS)
          asm volatile(READ_ONCE("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, once;")
                       ::"r"(target + cell / CELLS * PITCH + cell % CELLS * 16), "l"(source + cell * 16) : "memory");
    }
  }

  inline void anticipate(int) {}
  inline void await_routing(int layer) { choose_experts(mail, layer + 1, deadline); }

  inline void run(const Context& context, const bf16* norm, const bf16* head) {
    read_layers(*this, context, norm);
    spare++;  // There is no more mail to hold up.
    read_plain<HEAD>(*this, head);
  }
};

// Fetches into the L2 cache up to AHEAD stages before the loader, a line at a time: an even flow delays mail least.
struct Scout {
  long long deadline;
  const Mail* mail;
  int reached = 0;
  u32 last = 0;

  template <int SCALES, int CELLS> inline void read(const Stage<SCALES, CELLS>& stage) {
    for (reached++; reached > shared.started + AHEAD; check(deadline)) __nanosleep(50);
    if (reached <= shared.started + 1) return;
    UNROLL for (int each = 0; each < SCALES; each++) asm volatile("prefetch.global.L2 [%0];" ::"l"(stage.scales[each]));
    if (!stage.scouted) return;
    for (int each = 0; each < (CELLS ? 2 * stage.pieces : 8); each++) {
      pause(CELLS ? SCOUT_PAUSE : SCOUT_PAUSE * stage.scouted / (2 * CHUNK));
      if (threadIdx.x % 32 == (CELLS ? each * 4 : each) && threadIdx.x % 32 < 8 * stage.pieces)
        prefetch(stage.line, (CELLS ? 4 : 1) * stage.scouted);
    }
  }

  // Fetch this block's part of the guessed experts, the likeliest first, until the real ones are known. Nothing waits
  // for a scout, so it may find the guess overwritten already.
  inline void anticipate(int layer) {
    using M = Matrix<GATE_UP>;
    int lane = threadIdx.x % 32;
    auto too_late = [&] { return __any_sync(ALL, shared.routed > layer); };
    float scores[4];
    for (bool arrived = false; !__all_sync(ALL, arrived); check(deadline)) {
      if (too_late()) return;
      __nanosleep(200);
      uint4 words = peek(&mail->guesses[min(lane * 4, EXPERTS - 4)]);
      arrived = stamped(words, layer + 1);
      scores[0] = __uint_as_float(words.x), scores[1] = __uint_as_float(words.y);
      scores[2] = __uint_as_float(words.z), scores[3] = __uint_as_float(words.w);
    }
    u32 chosen = rank_experts(scores);
    constexpr int BYTES = 2 * MLP * M::STRIDE, PIECE = 2 * CHUNK;
    ROLLED for (int rank = 0; rank < ACTIVE; rank++) {
      auto weights = static_cast<const char*>(shared.layers[layer].matrices[2][0]);
      weights += (long long)expert_of(__shfl_sync(ALL, chosen, rank)) * BYTES;
      ROLLED for (int at = blockIdx.x * PIECE; at < BYTES; at += BLOCKS * PIECE) {
        if (too_late()) return;
        pause(GUESS_PAUSE);
        if (lane == 0) prefetch(weights + at, min(PIECE, BYTES - at));
      }
    }
  }

  inline void pause(u32 cycles) {
    while ((u32)clock() - last < cycles) {}
    last = clock();
  }

  static inline void prefetch(const char* start, int bytes) {
    asm volatile(READ_ONCE("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, once;") ::"l"(start), "r"(bytes));
  }

  inline void await_routing(int layer) {
    for (; shared.routed <= layer; check(deadline)) __nanosleep(50);
  }

  inline void run(const Context& context, const bf16* norm, const bf16* head) {
    read_layers(*this, context, norm);
    read_plain<HEAD>(*this, head);
  }
};
