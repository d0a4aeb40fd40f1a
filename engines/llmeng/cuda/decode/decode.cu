// One decode step of up to 8 rows, all layers, in one launch. megakernel.py defines the model's constants. A row is a
// sequence's newest token, or a guess that follows the row before it.
//
// There is one block on each multiprocessor. In each, loader warps stream the block's share of every matrix, and
// of the KV cache, through a ring in shared memory. They need nothing that the step computes but a router's
// choice, so they keep the memory bus busy while the eight worker warps wait for other blocks. A scout warp runs ahead.
// Weights and cache stay in their own formats until they are in registers; activations are always bfloat16.
//
// Blocks meet at no barrier. They pass activations as "mail": float32 words in global memory whose low byte is a
// stamp, the layer's number plus one. A reader polls the words themselves, so a hand-over costs one trip to the L2
// cache. A word is not overwritten too early, because whoever reads in a phase also writes in it, and the next
// layer's mail depends on all that this layer wrote. What a launch leaves is stamped LAYERS, which is never 1.

#include "../kernels/common.cuh"
#include "layout.cuh"
#include "instructions.cuh"
#include "formats.cuh"
#include "mail.cuh"
#include "routing.cuh"
#include "division.cuh"
#include "loader.cuh"
#include "worker.cuh"

extern "C" __global__ void __launch_bounds__(WORKERS + 128, 1) decode(
    const Layer* layers, const bf16* embedding, const bf16* norm, const bf16* head, const float* rotary,
    const int* last_tokens, Mail* mail, const int* tokens, const int* rows, const int* tables, bf16* logits,
    u32* cycles) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  int thread = threadIdx.x;
  long long deadline = clock64() + PATIENCE;
  shared.started = 0, shared.routed = 0;
  if (thread < LAYERS) shared.layers[thread] = layers[thread];
  if (thread < ROWS) {
    const int* row = rows + thread * FIELDS;
    shared.tokens[thread] = tokens[thread] < 0 ? last_tokens[row[FIELD_SEAT]] : tokens[thread];
    shared.lengths[thread] = max(row[FIELD_LENGTH], 1);
  }
  if (thread < STAGES) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(&shared.filled[thread])), "n"(FILLERS));
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(&shared.drained[thread])), "n"(WARPS));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if (TIMELINE && thread < 2 * PHASES) shared.cycles[thread / 2][thread % 2] = 0;
  __syncthreads();

  // Registers pass between whole groups of four warps, so an idle warp comes along. A spill would go to the L2 cache.
  if (thread >= WORKERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    int warp = (thread - WORKERS) / 32;
    if (warp < LOADERS) Loader{deadline, mail, warp % LOADERS}.run(Context(rows, tables), norm, head);
    else if (warp == LOADERS) Scout{deadline, mail}.run(Context(rows, tables), norm, head);
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
  Context context(rows, tables);
  using Owned = Matrix<OUT>;
  for (int at = thread; at < (Owned::end() - Owned::begin()) * ROWS * 8; at += WORKERS) {
    int tile = at / (8 * ROWS), row = at / 8 % ROWS, column = (Owned::begin() + tile) * 8 + at % 8;
    shared.residual[tile][row][at % 8] = low_half(embedding[(long long)shared.tokens[row] * HIDDEN + column]);
  }
  Worker{deadline, mail, embedding, logits, rotary}.run(context, norm);
  if (TIMELINE && thread == 0)
    for (int at = 0; at < 2 * PHASES; at++) cycles[blockIdx.x * 2 * PHASES + at] = shared.cycles[at / 2][at % 2];
}
