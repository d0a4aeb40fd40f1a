// Turning weights, keys and values of 8 or 4 bits into bfloat16 operands. No conversion of theirs rounds.

// FP8 weights are left 2^120 times too small, which saves an instruction. Their inputs and sums make up for it.
constexpr float INPUT_LIFT = 0x1p64f, SUM_LIFT = 0x1p56f;

// The even or the odd columns, from matrices of byte pairs that were loaded transposed.
inline uint4 widen_alternate(uint4 m, int odd) {
  return {widen_e4m3(m.x, odd, odd + 2), widen_e4m3(m.y, odd, odd + 2), widen_e4m3(m.z, odd, odd + 2),
          widen_e4m3(m.w, odd, odd + 2)};
}

// Four columns of a row that will be multiplied by numbers of BITS. A matrix of bytes gives a lane four adjacent
// columns where the product expects two and, eight further on, two more; so the row's columns are moved to match.
template <int BITS> inline void store_operand(bf16* row, int column, float4 v) {
  if (BITS != 8) return store_four(row + column, v);
  u32* pairs = reinterpret_cast<u32*>(row + (column & ~15) + column % 16 / 2);
  pairs[0] = narrow(v.x, v.y), pairs[4] = narrow(v.z, v.w);
}

// Four columns of a key or a value.
inline void store_cached(void* head, int column, float4 v) {
  if (CACHE_BITS == 16) return store_four(static_cast<bf16*>(head) + column, v);
  unsigned short low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(v.y), "f"(v.x));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(v.w), "f"(v.z));
  static_cast<u32*>(head)[column / 4] = low | (u32)high << 16;
}

// The k-th 32 columns of an AWQ group (see awq/packing.py), less the zero point in the group's `own` word.
inline uint4 widen_nibbles(uint4 m, int k, u32 own) {
  constexpr u32 UNIT = 0x43004300;  // Under this exponent the last bit counts 1.
  auto widen = [&](u32 word) {
    u32 pair = (word >> 4 * k & 0x000f000f) | UNIT;
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"((own & 15) * 0x10001 | UNIT));
    return pair;
  };
  return {widen(m.x), widen(m.y), widen(m.z), widen(m.w)};
}

// A warp's share of one chunk of a tile, and the scale of the line whose sums this lane holds.
struct Operand {
  uint4 at[SLICE / 32];
  float scale;
};

// What it is multiplied by, for each four rows.
constexpr int QUADS = ceil_div(ROWS, 4);
struct Inputs {
  uint4 at[QUADS][SLICE / 64];
};

// A tile's sums over the chunks so far. Lane l holds those of line l / 4, for row l % 4 of each four.
// The instruction wants 16 lines, so it is given a line's even groups of 8 columns as one, and its odd groups as
// another. A row is split in the same way, and the products of unlike groups are unused.
template <int BITS> struct Total {
  float4 products[QUADS][2] = {};  // two, so that neither waits for the other
  float scaled[QUADS] = {};

  inline void add(const Inputs& inputs, const Operand& weights) {
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      UNROLL for (int k = 0; k < SLICE / 64; k++) {
        uint4 x = inputs.at[quad][k];
        multiply(products[quad][0], weights.at[2 * k], x.x, x.y);
        multiply(products[quad][1], weights.at[2 * k + 1], x.z, x.w);
      }
      if (BITS < 16) scaled[quad] += unscaled(quad) * weights.scale, products[quad][0] = products[quad][1] = {};
    }
  }
  inline float value(int quad) const { return BITS == 16 ? unscaled(quad) : scaled[quad]; }
  inline float unscaled(int quad) const {
    return (products[quad][0].x + products[quad][0].w) + (products[quad][1].x + products[quad][1].w);
  }
};
