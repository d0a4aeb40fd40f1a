// What the kernels that feed Hopper's tensor cores from shared memory have in common.
//
// An operand there has lines of 128 bytes, whose eight cells of 16 bytes are permuted by the line's number.

inline u32 cell_in_lines(int line, int cell) { return line * 128 + (cell ^ line % 8) * 16; }

// Eight lines take 1,024 bytes. Of an operand that is read transposed, the next 64 columns are FURTHER bytes on.
template <int FURTHER = 16> inline unsigned long long describe(u32 start) {
  return 1ull << 62 | (1024ull / 16) << 32 | (u32)(FURTHER / 16 << 16 | start / 16 % 16384);
}

inline void fence_for_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warpgroup's sums for 64 rows. Entry i of lane l is in row l / 4 + 8 (i / 2 % 2) of its warp's 16, and in column
// 8 (i / 4) + 2 (l % 4) + i % 2. SUMS makes 64 entries the operands of an instruction, and SUM_NAMES is the first 64.
#define EIGHT(s, i) "+f"((s)[i]), "+f"((s)[i + 1]), "+f"((s)[i + 2]), "+f"((s)[i + 3]), "+f"((s)[i + 4]), \
                    "+f"((s)[i + 5]), "+f"((s)[i + 6]), "+f"((s)[i + 7])
#define SUMS(s) \
  EIGHT(s, 0), EIGHT(s, 8), EIGHT(s, 16), EIGHT(s, 24), EIGHT(s, 32), EIGHT(s, 40), EIGHT(s, 48), EIGHT(s, 56)
#define SUM_NAMES                                                                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "    \
  "%23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "    \
  "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

struct alignas(64) TensorMap {
  char opaque[128];
};

// By the copy engine, which permutes the cells itself. The barrier `filled` waits for the box's BYTES too.
template <int BYTES> inline void copy_box(u32 target, u32 filled, const TensorMap* boxes, int column, int line) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%1], %5;"
               "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4}], [%1];"
               ::"r"(target), "r"(filled), "l"(boxes), "r"(column), "r"(line), "n"(BYTES) : "memory");
}

// A cell that is not present becomes 0.
inline void copy_cell(u32 target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

inline void await_cells() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// For a slot that a loader warpgroup fills, and the eight warps of two worker warpgroups drain.
inline void init_barriers(const unsigned long long* filled, const unsigned long long* drained) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 128;" ::"r"(address(filled)));
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 8;" ::"r"(address(drained)));
}
