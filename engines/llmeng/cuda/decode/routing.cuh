// A mixture of experts runs as one wide MLP, with a slot for each row's each expert. The loader cannot know what to
// read until the router's scores arrive, so it collects them and chooses the experts itself.
//
// The memory bus idles until then, so the router does not wait for its input, which is the layer's input plus OUT's
// product. It scores the first in the phase GUESS, and adds the second in ROUTER, straight from what attention gave,
// by the product of the two matrices. The norm's scale changes no ranking, and is applied to the experts' shares.
//
// For a single row, the scouts meanwhile fetch the best experts of GUESS into the L2 cache. No result depends on that.

static_assert(EXPERTS <= 8 * BLOCKS, "a thread keeps one score from GUESS to ROUTER");

// Orders as the score does, and names the expert in its low byte, where the first expert wins a tie.
inline u32 ranking(float score, int expert) {
  u32 bits = __float_as_uint(score);
  return ((bits >> 31 ? ~bits : bits | 1u << 31) & ~0xffu) | (255 - expert);
}

inline float score_of(u32 key) { return stampable(__uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key)); }

// By one warp, four experts to a lane. Lane r gets the ranking of the r-th best. Whatever the scores hold, NaN too, it
// is of an expert that exists.
inline u32 rank_experts(const float (&scores)[4]) {
  int lane = threadIdx.x % 32;
  u32 keys[4], chosen = 0;
  UNROLL for (int i = 0; i < 4; i++) keys[i] = lane * 4 < EXPERTS ? ranking(scores[i], lane * 4 + i) : 0;
  UNROLL for (int rank = 0; rank < ACTIVE; rank++) {
    u32 best = __reduce_max_sync(ALL, max(max(keys[0], keys[1]), max(keys[2], keys[3])));
    if (lane == rank) chosen = best;
    UNROLL for (int i = 0; i < 4; i++) keys[i] = keys[i] == best ? 0 : keys[i];
  }
  return chosen;
}

inline int expert_of(u32 key) { return 255 - (key & 0xff); }

inline void choose_experts(const Mail* mail, u32 stamp, long long deadline) {
  int lane = threadIdx.x % 32;
  bool present = lane * 4 < EXPERTS;
  float4 scores[ROWS];
  collect(scores, [&](int row) { return &mail->scores[row][lane * 4]; }, [&](int) { return present; }, stamp, deadline);
  UNROLL for (int row = 0; row < ROWS; row++) {
    float own[4] = {scores[row].x, scores[row].y, scores[row].z, scores[row].w};
    u32 chosen = rank_experts(own);
    float peak = score_of(__shfl_sync(ALL, chosen, 0));
    UNROLL for (int i = 0; i < (RENORMALIZE ? 0 : 4); i++)
      if (present) shared.gaps[row][lane * 4 + i] = own[i] - peak;
    if (lane < ACTIVE) {
      shared.experts[row * ACTIVE + lane] = expert_of(chosen);
      shared.chosen_gaps[row * ACTIVE + lane] = score_of(chosen) - peak;
      if (RENORMALIZE) shared.gaps[row][lane] = score_of(chosen) - peak;
    }
  }
  __syncwarp();
  shared.routed = stamp;
}

// What a row keeps of a gated value: its share in the row's own slots, and nothing in the others'.
inline float routed_part(float value, int row, int column, float norm_scale) {
  if (!EXPERTS) return value;
  int slot = column / MLP;
  float total = 0;
  for (int each = 0; each < RIVALS; each++) total += __expf(shared.gaps[row][each] * norm_scale);
  return slot / greater(ACTIVE, 1) == row ? value * __fdividef(__expf(shared.chosen_gaps[slot] * norm_scale), total)
                                          : 0;
}
