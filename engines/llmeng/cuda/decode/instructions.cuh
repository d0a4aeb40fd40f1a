// The PTX instructions that the kernel uses, and small helpers for vectors.

inline float low_half(u32 pair) { return __uint_as_float(pair << 16); }
inline float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
inline float4 widen(uint2 v) { return {low_half(v.x), high_half(v.x), low_half(v.y), high_half(v.y)}; }
inline float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
inline float4 times(float4 a, float b) { return times(a, float4{b, b, b, b}); }
inline float squared(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }
inline uint2 load_four(const bf16* source) { return __ldg(reinterpret_cast<const uint2*>(source)); }
inline void sync_workers() { asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory"); }

inline void store_four(bf16* target, float4 v) {
  *reinterpret_cast<uint2*>(target) = uint2{narrow(v.x, v.y), narrow(v.z, v.w)};
}

// Four 8x8 matrices. Lane l names line l % 8 of matrix l / 8.
inline uint4 load_matrices(u32 line) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(line) : "memory");
  return m;
}

inline uint4 load_transposed(u32 line) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(line) : "memory");
  return m;
}

// Adds a 16x16 matrix times a 16x8 one.
inline void multiply(float4& c, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Where a lane points to load Product's `a`, whose four matrices start at columns 0, 16, 8 and 24.
inline int stacked_column(int lane) { return (lane & 8) * 2 + (lane & 16) / 2; }

// The 8x8 product of two 8x32 operands, a times b transposed. Lane l holds row l / 4, columns 2 (l % 4) and the next.
// The instruction wants 16 rows, so a's two halves stand one above the other, and half of each result is unused.
struct Product {
  float4 first = {}, second = {};

  inline void add(uint4 a, uint4 b) {
    multiply(first, a, b.x, b.y);
    multiply(second, a, b.z, b.w);
  }
  inline float2 value() const { return {first.x + second.z, first.y + second.w}; }
  inline void scale(float factor) { first = times(first, factor), second = times(second, factor); }
};
