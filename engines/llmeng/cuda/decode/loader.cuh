// The loader and scout warps.

// What is read once should not push the mail out of the L2 cache.
#define READ_ONCE(instruction) \
  "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;" instruction "}"

struct Loader {
  long long deadline;
  const Mail* mail;
  Cursor next, oldest;
  int started = 0, spare = IN_FLIGHT;  // stages; more in flight would make the workers' polls queue behind them

  inline void read(const bf16* line, int bytes) {
    shared.started = ++started;
    if (spare) {
      spare--;
    } else {
      await_barrier(&shared.filled[oldest.stage], oldest.parity, deadline);
      oldest.advance();
    }
    await_barrier(&shared.drained[next.stage], next.parity ^ 1, deadline);
    u32 filled = address(&shared.filled[next.stage]), lane = threadIdx.x % 32;
    if (lane == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(filled), "r"(8 * bytes) : "memory");
    __syncwarp();
    if (lane < 8)
      asm volatile(READ_ONCE("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                             "[%0], [%1], %2, [%3], once;")
                   ::"r"(address(shared.ring[next.stage][lane])), "l"(line), "r"(bytes), "r"(filled) : "memory");
    next.advance();
  }

  inline void await_routing(int layer) { choose_experts(mail, layer + 1, deadline); }

  inline void run(const Context& context, const bf16* norm, const bf16* head) {
    read_layers(*this, context, norm);
    spare++;  // There is no more mail to hold up.
    read_matrix<HEAD>(*this, head);
  }
};

// Fetches into the L2 cache up to AHEAD stages before the loader, a line at a time: an even flow delays mail least.
struct Scout {
  long long deadline;
  int reached = 0;
  u32 last = 0;

  inline void read(const bf16* line, int bytes) {
    for (reached++; reached > shared.started + AHEAD; check(deadline)) __nanosleep(50);
    if (reached <= shared.started + 1) return;
    for (int each = 0; each < 8; each++) {
      while ((u32)clock() - last < SCOUT_PAUSE) {}
      last = clock();
      if (threadIdx.x % 32 == each)
        asm volatile(READ_ONCE("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, once;")
                     ::"l"(line), "r"(bytes));
    }
  }

  inline void await_routing(int layer) {
    for (; shared.routed <= layer; check(deadline)) __nanosleep(50);
  }

  inline void run(const Context& context, const bf16* norm, const bf16* head) {
    read_layers(*this, context, norm);
    read_matrix<HEAD>(*this, head);
  }
};
