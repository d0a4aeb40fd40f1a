// The worker warps.

struct Worker {
  long long deadline;
  Mail* mail;
  const bf16* embedding;
  bf16* logits;
  const float* rotary;
  Cursor next;
  u32 held, witness;  // of the stage that has been acquired: this lane's line, and see `release`
  int flip = 0;  // which of two buffers to fill before the next sync_workers
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  float guessed = 0;  // see routing.cuh
  u32 marked = clock();

  inline void mark(Phase phase, bool working) {
    if (TIMELINE && threadIdx.x == 0) {
      u32 now = clock();
      shared.cycles[phase][working] += now - marked;
      marked = now;
    }
  }

  // The address of this lane's line in the next stage, once that has arrived.
  inline u32 acquire() {
    await_barrier(&shared.filled[next.stage], next.parity, deadline);
    witness = 0;
    return address(shared.ring[next.stage][lane % 8]);
  }

  inline uint4 witnessed(uint4 loaded) {
    witness |= loaded.w;
    return loaded;
  }

  // Give the stage back. An arrival can overtake loads from shared memory that are queued behind polls, and the
  // stage would be refilled under them; so its address is made to depend on a word from each, through a zero that
  // the compiler cannot see.
  inline void release() {
    u32 zero = (unsigned long long)deadline >> 63, drained = address(&shared.drained[next.stage]) + (witness & zero);
    __syncwarp();
    if (lane == 0) arrive(drained);
    next.advance();
  }

  // A tile's chunks must be taken in order. This one is in a stage that has `parts` of them.
  template <Phase PHASE> inline Operand take_weights(int chunk, int part, int parts) {
    using M = Matrix<PHASE>;
    if (part == 0) held = acquire();
    u32 line = held + (part * CHUNK + warp * SLICE) * M::BITS / 8 + lane / 8 * 16;
    const u32* scales = &shared.scales[next.stage * STAGE_SCALES + (part * SCALED_WARPS + warp % SCALED_WARPS) * 8];
    uint4 loaded[M::BITS / 4] = {};
    UNROLL for (int k = 0; k < M::BITS / 4; k++)
      if (M::has(chunk, warp * SLICE + k * 32 * M::PACK)) loaded[k] = witnessed(load_matrices(line + 64 * k));
    u32 own = M::BITS < 16 ? scales[lane / 4] : 0;
    witness |= own;
    if (part == parts - 1) release();

    Operand weights = {{}, __uint_as_float(M::BITS == 4 ? own & ~15u : own)};
    UNROLL for (int k = 0; k < SLICE / 32; k++) {
      uint4 m = loaded[k / M::PACK];
      weights.at[k] = M::BITS == 16  ? m
                      : M::BITS == 4 ? widen_nibbles(m, k, own)
                      : k % 2        ? widen_columns<false>(m.z, m.w)
                                     : widen_columns<false>(m.x, m.y);
    }
    return weights;
  }

  template <Phase PHASE> inline Inputs take_inputs(int chunk) const {
    using M = Matrix<PHASE>;
    int column = chunk * M::STEP + warp * SLICE + lane / 8 * 16 + lane % 2 * 8;
    Inputs inputs = {};
    UNROLL for (int quad = 0; quad < QUADS; quad++)
      UNROLL for (int k = 0; k < SLICE / 64; k++) {
        uint4& x = inputs.at[quad][k];
        if (M::has(chunk, warp * SLICE + k * 64))
          x = load_matrices(address(&shared.x[min(quad * 4 + lane % 8 / 2, ROWS - 1)][column]) + 128 * k);
        if (M::COLUMNS % 64 && !M::has(chunk, warp * SLICE + k * 64 + 32)) x.z = x.w = 0;
      }
    return inputs;
  }

  // Without a branch between them, a stage's chunks overlap. A matrix of one chunk has its `inputs` already.
  template <Phase PHASE, int PARTS, class Sums> inline void add_stage(Sums& total, int stage, Inputs& inputs) {
    using M = Matrix<PHASE>;
    UNROLL for (int part = 0; part < PARTS; part++) {
      if (M::CHUNKS > 1) inputs = take_inputs<PHASE>(stage * M::PACK + part);
      total.add(inputs, take_weights<PHASE>(stage * M::PACK + part, part, PARTS));
    }
  }

  template <int BITS> inline void keep(const Total<BITS>& total, int place) {
    UNROLL for (int quad = 0; quad < QUADS; quad++)
      if (int row = quad * 4 + lane % 4; row < ROWS) shared.sums[flip][warp][place][row][lane / 4] = total.value(quad);
  }

  // Fill this warp's slices of x from the mail, or with stamp 0 from the embedding. A norm's weights are applied
  // here; its scale, which needs the `squares` of the whole row, is applied to the products.
  template <Phase PHASE> inline void gather(const u32* source, u32 stamp, const bf16* norm, float (&squares)[ROWS]) {
    using M = Matrix<PHASE>;
    constexpr int SPAN = lesser(M::CHUNKS, greater(1, 12 / ROWS));  // chunks in one round of polling
    bool embedded = (PHASE == QKV_PHASE || PHASE == GUESS) && !stamp;
    UNROLL for (int round = 0; round < M::CHUNKS; round += SPAN) {
      int first = round * M::STEP + warp * SLICE + lane * 4;
      uint2 weights[SPAN];
      float4 values[SPAN * ROWS];
      auto inside = [&](int i) {
        int chunk = round + i / ROWS;
        return M::in_chunk(warp * SLICE + lane * 4) &&
               ((chunk + 1) * M::STEP <= M::WIDTH || (chunk < M::CHUNKS && first + i / ROWS * M::STEP < M::WIDTH));
      };
      auto words = [&](int i) { return source + first + (i % ROWS * M::WIDTH + i / ROWS * M::STEP); };
      UNROLL for (int i = 0; i < SPAN; i++)
        if (M::NORMED && inside(i * ROWS)) weights[i] = load_four(norm + first + i * CHUNK);
      if (!embedded) {
        if (SPAN * ROWS > 1 && round == 0) await_first(words(0), inside(0), stamp, deadline);
        collect(values, words, inside, stamp, deadline);
      }
      UNROLL for (int i = 0; i < SPAN * ROWS; i++) {
        int row = i % ROWS, column = first + i / ROWS * M::STEP;
        if (!inside(i)) continue;
        if (embedded)
          values[i] = widen(load_four(embedding + (long long)shared.tokens[row] * HIDDEN + column));
        squares[row] += squared(values[i]);
        if (M::NORMED) values[i] = times(values[i], widen(weights[i / ROWS]));
        store_operand<M::BITS>(shared.x[row], column, M::BITS == 8 ? times(values[i], INPUT_LIFT) : values[i]);
      }
    }
    __syncwarp();
  }

  // Add up the warps' sums for `count` tiles, one thread to a value, and pass the values on.
  template <Phase PHASE> inline void finish(int first, int count, u32 stamp) {
    using M = Matrix<PHASE>;
    sync_workers();
    int i = threadIdx.x % 8, row = threadIdx.x / 8 % ROWS, place = threadIdx.x / (8 * ROWS);
    int tile = first + place, line = tile * 8 + i;
    float value = 0, squares = 0;
    if (place < count) {
      UNROLL for (int each = 0; each < WARPS; each++) {
        value += shared.sums[flip][each][place][row][i];
        if (M::NORMED) squares += shared.squares[row][each];
      }
    }
    flip ^= 1;
    if (M::BITS == 8) value *= SUM_LIFT;
    float norm_scale = M::NORMED && PHASE != GUESS ? rsqrtf(squares * (1.0f / HIDDEN) + (float)EPS) : 1;
    value *= norm_scale;
    float up = PHASE == GATE_UP ? __shfl_down_sync(ALL, value, 4) : 0;
    if (place >= count) return;
    if (PHASE == QKV_PHASE) post(&mail->qkv[row][line], value, stamp);
    if (PHASE == ROUTER) post(&mail->scores[row][line], guessed + value, stamp);
    if (PHASE == GUESS) guessed = value;
    if (PHASE == GUESS && GUESSES) post(&mail->guesses[line], value, stamp);
    if (PHASE == GATE_UP && i < 4) {
      float gated = __fdividef(value, 1 + __expf(-value)) * up;
      post(&mail->gated[row][tile * 4 + i], routed_part(gated, row, tile * 4, norm_scale), stamp);
    }
    if (PHASE == OUT || PHASE == DOWN)
      post(PHASE == OUT ? &mail->middle[row][line] : &mail->hidden[row][line],
           shared.residual[tile - M::begin()][row][i] += value, stamp);
    if (PHASE == HEAD && line < VOCAB) logits[row * VOCAB + line] = (bf16)narrow(value, 0);
  }

  template <Phase PHASE> inline void matrix(const u32* source, u32 source_stamp, const bf16* norm, u32 stamp) {
    using M = Matrix<PHASE>;
    int first = M::begin(), tiles = M::end() - first;
    if (!tiles) return;

    // The first tiles (in a small model, all) go into registers while the input is still on its way.
    constexpr int MOST = ceil_div(M::TILES, M::SHARES), HELD = ROWS > 2 ? 4 : 6;
    constexpr bool ROUTED = EXPERTS && PHASE == GATE_UP;  // Its input comes before its weights.
    constexpr int EARLY = ROUTED ? 0 : lesser(lesser(MOST, BUNCH), HELD / M::CHUNKS);
    Operand early[greater(EARLY, 1)][M::CHUNKS];
    Inputs inputs;
    UNROLL for (int place = 0; place < EARLY; place++)
      UNROLL for (int chunk = 0; chunk < M::CHUNKS; chunk++) {
        int part = chunk % M::PACK, parts = lesser(M::PACK, M::CHUNKS - (chunk - part));
        early[place][chunk] = place < tiles ? take_weights<PHASE>(chunk, part, parts) : Operand{};
      }
    float squares[ROWS] = {};
    gather<PHASE>(source, source_stamp, norm, squares);
    mark(PHASE, false);

    Total<M::BITS> totals[greater(EARLY, 1)];
    UNROLL for (int chunk = 0; chunk < (EARLY || M::CHUNKS == 1 ? M::CHUNKS : 0); chunk++) {
      inputs = take_inputs<PHASE>(chunk);
      UNROLL for (int place = 0; place < EARLY; place++) totals[place].add(inputs, early[place][chunk]);
    }
    UNROLL for (int row = 0; row < (M::NORMED ? ROWS : 0); row++) {
      float total = sum_across<32>(squares[row]);
      if (lane == 0) shared.squares[row][warp] = total;
    }
    UNROLL for (int place = 0; place < EARLY; place++) keep(totals[place], place);

    int place = EARLY;
    do {
      for (; EARLY < MOST && place < min(BUNCH, tiles); place++) {
        Total<M::BITS> total;
        constexpr int WHOLE = M::CHUNKS / M::PACK, REST = M::CHUNKS % M::PACK;
        for (int stage = 0; stage < WHOLE; stage++) add_stage<PHASE, M::PACK>(total, stage, inputs);
        add_stage<PHASE, REST>(total, WHOLE, inputs);
        keep(total, place);
      }
      finish<PHASE>(first, min(BUNCH, tiles), stamp);
      place = 0, first += BUNCH, tiles -= BUNCH;
    } while (MOST > BUNCH && tiles > 0);
    mark(PHASE, true);
  }

  inline void load_angles(int position, float4& cos, float4& sin) {
    const float* angles = rotary + position * DIM + lane * 4 % (DIM / 2);
    cos = *reinterpret_cast<const float4*>(angles);
    sin = times(*reinterpret_cast<const float4*>(angles + DIM / 2), lane * 4 % DIM < DIM / 2 ? -1.0f : 1.0f);
  }

  // Normalise and rotate the new token's heads, a warp to each, and cache its key and value. The keys and values of
  // the rows behind follow them in `heads`, the nearest first.
  inline void prepare_heads(const Context& context, const Layer& layer, float4 own_cos, float4 own_sin, u32 stamp) {
    int column = lane * 4 % DIM;
    for (int each = warp; each < GROUP + 2 + (CHAIN > 1 ? 2 * context.behind : 0); each += WARPS) {
      int back = CHAIN > 1 ? max(each - GROUP, 0) / 2 : 0;
      bool is_query = each < GROUP, is_value = each == GROUP + 2 * back + 1;
      float4 cos = own_cos, sin = own_sin;
      if (back) load_angles(context.position - back, cos, sin);
      int head = is_query ? context.kv_head * GROUP + each : HEADS + is_value * KV_HEADS + context.kv_head;
      uint2 weights = QK_NORM ? load_four(layer.qk_norm + !is_query * DIM + column) : uint2{};
      char* slot = context.page(layer.cache, is_value, context.pages - 1) + context.position % PAGE * HEAD_BYTES;
      const u32* words = &mail->qkv[context.row - back][head * DIM + column];
      float4 values[1];
      collect(values, [&](int) { return words; }, [](int) { return true; }, stamp, deadline);
      float4 v = values[0];
      if (!is_value) {
        float scale = QK_NORM ? rsqrtf(sum_across<DIM / 4>(squared(v)) * (1.0f / DIM) + (float)EPS) : 1;
        if (QK_NORM) v = times(v, widen(weights));
        auto turn = [](float x, float c, float s) { return x * c + __shfl_xor_sync(ALL, x, DIM / 8) * s; };
        v = {turn(v.x, cos.x, sin.x), turn(v.y, cos.y, sin.y), turn(v.z, cos.z, sin.z), turn(v.w, cos.w, sin.w)};
        v = times(v, scale);
      }
      if (lane >= DIM / 4) continue;
      if (is_query) store_operand<CACHE_BITS>(shared.heads[each], column, v);
      else store_cached(shared.heads[each], column, v);
      if (!is_query && !back && context.table && (context.pages - 1) % SPLITS == context.split)
        store_cached(slot, column, v);
    }
    sync_workers();
  }

  // A stage's line i holds tokens 8 i to 8 i + 7 of a page. Warp w scores the w-th of each line; then every warp
  // takes the softmax of all 64 and weighs its own columns of the values. The new token is not in the stage, so
  // lanes that name it, a row behind it or a slot beyond it, read `heads` instead.
  inline void attend(const Context& context, const Layer& layer, float4 cos, float4 sin, u32 stamp) {
    if (context.split >= context.pages) return;
    prepare_heads(context, layer, cos, sin, stamp);
    mark(ATTENTION, false);
    constexpr int OWN = DIM / WARPS / 8;  // 8-column matrices of the values for each warp
    const float scale = 1.4426950408889634f * rsqrtf(DIM);
    int member = lane / 4, pair = lane % 4 * 2;
    uint4 queries[DIM / 32];
    UNROLL for (int k = 0; k < DIM / 32; k++)
      queries[k] = load_matrices(address(&shared.heads[min(lane % 8, GROUP - 1)][k * 32 + stacked_column(lane)]));
    Product totals[OWN];
    float peak = minus_infinity(), weight = 0;

    for (int page = context.split; page < context.pages; page += SPLITS) {
      int newest = context.position - page * PAGE;
      int cached = CHAIN > 1 ? newest - context.behind : newest;
      auto fresh = [&](int token) { return GROUP + (CHAIN > 1 ? 2 * max(newest - token, 0) : 0); };
      u32 line = acquire();
      int token = lane % 8 * 8 + warp;
      u32 key = token < cached ? line + warp * HEAD_BYTES : address(shared.heads[fresh(token)]);
      uint4 keys[HEAD_BYTES / 64];
      UNROLL for (int k = 0; k < HEAD_BYTES / 64; k++) keys[k] = witnessed(load_matrices(key + k * 64 + lane / 8 * 16));
      Product product;
      UNROLL for (int k = 0; k < DIM / 32; k++) {
        uint4 m = keys[k * CACHE_BITS / 16];
        product.add(queries[k], CACHE_BITS == 16 ? m : k % 2 ? widen_columns(m.z, m.w) : widen_columns(m.x, m.y));
      }
      release();
      float2 own = product.value();
      *reinterpret_cast<float2*>(&shared.scores[flip][member][warp * 8 + pair]) = {
          pair * 8 + warp <= newest ? own.x * scale : minus_infinity(),
          pair * 8 + 8 + warp <= newest ? own.y * scale : minus_infinity()};
      line = acquire();
      uint4 values[2 * OWN];
      UNROLL for (int half = 0; half < 2; half++) {
        int within = half * 4 + lane / 8;
        token = lane % 8 * 8 + within;
        u32 value = token < cached ? line + within * HEAD_BYTES : address(shared.heads[fresh(token) + 1]);
        if (CACHE_BITS == 8) {  // A matrix of byte pairs is two of the values': the even columns, and the odd.
          uint4 pairs = witnessed(load_transposed(value + warp * OWN / 2 * 16));
          UNROLL for (int m = 0; m < OWN; m++) values[2 * m + half] = widen_alternate(pairs, (warp * OWN + m) % 2);
        } else {
          UNROLL for (int m = 0; m < OWN; m++)
            values[2 * m + half] = witnessed(load_transposed(value + 16 * (warp * OWN + m)));
        }
      }
      sync_workers();

      float2 scores[WARPS];
      float new_peak = peak;
      UNROLL for (int w = 0; w < WARPS; w++) {
        scores[w] = *reinterpret_cast<float2*>(&shared.scores[flip][member][w * 8 + pair]);
        new_peak = fmaxf(new_peak, fmaxf(scores[w].x, scores[w].y));
      }
      flip ^= 1;
      new_peak = stampable(max_across<4>(new_peak));
      float fade = power_of_two(peak - new_peak);
      peak = new_peak, weight *= fade;
      u32 shares[WARPS];
      UNROLL for (int w = 0; w < WARPS; w++) {
        float a = power_of_two(scores[w].x - peak), b = power_of_two(scores[w].y - peak);
        weight += a + b;
        shares[w] = narrow(a, b);
      }
      UNROLL for (int m = 0; m < OWN; m++) {
        totals[m].scale(fade);
        totals[m].add({shares[0], shares[2], shares[1], shares[3]}, values[2 * m]);
        totals[m].add({shares[4], shares[6], shares[5], shares[7]}, values[2 * m + 1]);
      }
      release();
    }

    weight = sum_across<4>(weight);
    if (member < GROUP) {
      u32* partial = mail->partial[context.row][context.kv_head * GROUP + member][context.split];
      UNROLL for (int m = 0; m < OWN; m++) {
        constexpr int APART = 16 / CACHE_BITS;
        int matrix = warp * OWN + m, column = (matrix / APART * 8 + pair) * APART + matrix % APART;
        post(partial + column, totals[m].value().x, stamp);
        post(partial + column + APART, totals[m].value().y, stamp);
      }
      if (warp == 0) post(partial + DIM + lane % 4, lane % 2 ? weight : peak, stamp);
    }
    mark(ATTENTION, true);
  }

  // Join the splits: a warp takes 4 columns of a head for each SPAN lanes. The last blocks, which attend least,
  // go first.
  inline void merge(u32 stamp) {
    constexpr int SPAN = SPLITS > 8 ? 16 : SPLITS > 4 ? 8 : SPLITS > 2 ? 4 : 2, COLUMNS = 32 / SPAN * 4;
    static_assert(SPLITS <= SPAN);
    for (int item = (BLOCKS - 1 - blockIdx.x) * WARPS + warp; item < ROWS * QUERIES / COLUMNS; item += BLOCKS * WARPS) {
      int at = item * COLUMNS + lane / SPAN * 4, row = at / QUERIES, column = at % QUERIES, split = lane % SPAN;
      bool present = split < min(SPLITS, ceil_div(shared.lengths[row], PAGE));
      const u32* partial = mail->partial[row][column / DIM][split];
      float4 values[2];
      auto words = [&](int i) { return partial + (i ? DIM : column % DIM); };
      collect(values, words, [&](int) { return present; }, stamp, deadline);
      mark(MERGE, false);
      float peak = present ? values[1].x : -1e30f;
      float share = power_of_two(peak - max_across<SPAN>(peak));
      float weight = sum_across<SPAN>(values[1].y * share);
      float4 v = times(values[0], share);
      v = {sum_across<SPAN>(v.x), sum_across<SPAN>(v.y), sum_across<SPAN>(v.z), sum_across<SPAN>(v.w)};
      for (int i = split; i < 4; i += SPAN) {
        float total = i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
        post(&mail->attended[row][column + i], __fdividef(total, weight), stamp);
      }
      mark(MERGE, true);
    }
  }

  inline void run(const Context& context, const bf16* norm) {
    float4 cos, sin;
    load_angles(context.position, cos, sin);
    for (u32 stamp = 1; stamp <= LAYERS; stamp++) {
      const Layer& layer = shared.layers[stamp - 1];
      matrix<QKV_PHASE>(mail->hidden[0], stamp - 1, layer.attention_norm, stamp);
      if (EXPERTS) matrix<GUESS>(mail->hidden[0], stamp - 1, layer.mlp_norm, stamp);
      attend(context, layer, cos, sin, stamp);
      merge(stamp);
      if (EXPERTS) matrix<ROUTER>(mail->attended[0], stamp, nullptr, stamp);
      matrix<OUT>(mail->attended[0], stamp, nullptr, stamp);
      matrix<GATE_UP>(mail->middle[0], stamp, layer.mlp_norm, stamp);
      matrix<DOWN>(mail->gated[0], stamp, nullptr, stamp);
    }
    matrix<HEAD>(mail->hidden[0], LAYERS, norm, 0);
  }
};
