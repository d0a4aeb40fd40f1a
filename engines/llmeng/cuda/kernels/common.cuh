// What the kernels in CUDA C++ have in common: types, conversions, and waits that cannot hang the GPU.

typedef unsigned u32;
typedef unsigned short bf16;

#define inline __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr long long PATIENCE = 1ll << 33;  // cycles (about 4 s) after which every wait fails the launch
constexpr u32 ALL = 0xffffffff;

inline u32 address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
inline float minus_infinity() { return __uint_as_float(0xff800000); }

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <int LANES> inline float sum_across(float x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL, x, step);
  return x;
}

template <int LANES> inline float max_across(float x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL, x, step));
  return x;
}

// Bytes `low` and `high` of a word, from e4m3. The sign and the other seven bits go where bfloat16 has them, which
// leaves the number 2^120 times too small; without RESTORE it stays so.
template <bool RESTORE = true> inline u32 widen_e4m3(u32 word, int low, int high) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(0x8080 + 0x11 * low + 0x1100 * high));
  pair = pair << 4 & 0x87f087f0;
  if (RESTORE) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7b807b80));
  return pair;
}

// Eight bytes of e4m3, in order.
template <bool RESTORE = true> inline uint4 widen_columns(u32 first, u32 second) {
  return {widen_e4m3<RESTORE>(first, 0, 1), widen_e4m3<RESTORE>(first, 2, 3), widen_e4m3<RESTORE>(second, 0, 1),
          widen_e4m3<RESTORE>(second, 2, 3)};
}

// Fails the launch by a store to address 0. With a trap anywhere, ptxas would not use what setmaxnreg grants.
inline void check(long long deadline) {
  if (clock64() > deadline) asm volatile("st.volatile.global.u32 [%0], 0; exit;" ::"l"(0ll));
}

inline void await_barrier(const unsigned long long* barrier, u32 parity, long long deadline) {
  for (u32 passed;; check(deadline)) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(address(barrier)), "r"(parity) : "memory");
    if (passed) return;
  }
}

inline void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

inline void copy_word(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

inline void arrive_after_copies(u32 filled) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled) : "memory");
}
