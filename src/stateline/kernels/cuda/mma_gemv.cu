// A GEMV on the tensor cores, which sums in a GEMM's order. mma_gemv.py defines the macros.
//
// That order allows no split-K, so a block is one warp with only 16 rows, which spreads even a
// narrow matrix over the card. It fills its ring of stages while the kernel before finishes.
#include "activations.cuh"

constexpr int ROWS = 16, STEPS = DEPTH / STEP, PIECES = STEP / 8;  // a piece is 16 bytes
// If the rows are gated, the last 8 are the partners of the first, and meet them in one thread.
constexpr int BLOCK_OUTPUTS = GATED ? ROWS / 2 : ROWS;
constexpr int ELSEWHERE = -1;  // as in kernels/triton/experts_routing.py

enum Role { DENSE, EXPERTS_UP, EXPERTS_DOWN };

struct Arguments {
  const uint4 *x, *matrices;
  const unsigned short* bias;
  const volatile int* experts;  // of each choice. L1 may hold an earlier layer's until the wait
  void* out;
  long long x_stride;  // in pieces
};

struct Shared {
  uint4 stages[STAGES][ROWS][PIECES + 1];  // padded, so that 8 rows' pieces lie in different banks
  uint4 x[STEPS * PIECES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && DEPTH % STEP == 0 && OUTPUTS % ROWS == 0);

// A stage in registers. The token is every column of the second operand.
struct Fragments {
  unsigned weights[STEP / 16][4], x[STEP / 32][4];
};

DEVICE int lane() { return threadIdx.x % 32; }

// An evict_first hint gains 1% of a step, but CUDA 13.0 may compile it to an illegal instruction.
DEVICE void load_stage(Shared& s, const uint4* rows, int step) {
  if (step < STEPS) {
    int own_row = lane() / PIECES, piece = lane() % PIECES;
    rows += (own_row * STEPS + step) * PIECES + piece;
    UNROLL for (int first = 0; first < ROWS; first += 32 / PIECES) {
      const uint4* source = rows + (GATED ? first / 8 * OUTPUTS + first % 8 : first) * (DEPTH / 8);
      copy_async(&s.stages[step % STAGES][first + own_row][piece], source, true);
    }
  }
  commit_copies();
}

DEVICE Fragments read_stage(Shared& s, int step) {
  wait_for_copies<STAGES - 1>();
  __syncthreads();
  Fragments read;
  const uint4 *row = s.stages[step % STAGES][lane() % ROWS], *x = s.x + step * PIECES;
  UNROLL for (int index = 0; index < STEP / 16; index++) {
    if (index % 2 == 0) load_matrices(read.x[index / 2], x + 2 * index + lane() / 8);
    load_matrices(read.weights[index], row + 2 * index + lane() / ROWS);
  }
  return read;
}

DEVICE void multiply(const Fragments& stage, float* sums) {
  UNROLL for (int index = 0; index < STEP / 16; index++)
    mma(sums, stage.weights[index], stage.x[index / 2] + index % 2 * 2);
}

DEVICE void write_results(const Arguments& a, int choice, int first_output, const float* sums) {
  UNROLL for (int half = 0; half < 2 - GATED; half++) {
    int output = first_output + half * 8 + lane() / 4, at = choice * OUTPUTS + output;
    float y = ACTIVATION(sums[2 * half]) * (GATED ? sums[2] : 1);
    if (a.bias) y += to_float(a.bias[output]);
    if (FLOAT32_OUT) ((float*)a.out)[at] = y;
    else ((unsigned short*)a.out)[at] = to_pair(y, 0);
  }
}

extern "C" __global__ void __launch_bounds__(32, 1) mma_gemv(const Arguments a) {
  Shared& s = *(Shared*)shared;
  // The experts' first GEMV waits for the routing, so that their second can read that at once.
  if (ROLE == EXPERTS_UP) wait_for_inputs();
  let_next_start();
  int choice = blockIdx.y, first_output = blockIdx.x * BLOCK_OUTPUTS;
  long long expert = ROLE == DENSE ? 0 : a.experts[choice];
  if (expert == ELSEWHERE) return wait_for_inputs();
  const uint4* rows = a.matrices + (expert * (1 + GATED) * OUTPUTS + first_output) * (DEPTH / 8);
  _Pragma("unroll 1") for (int step = 0; step < STAGES; step++) load_stage(s, rows, step);

  wait_for_inputs();
  const uint4* x = a.x + choice / CHOICES_TO_A_ROW * a.x_stride;
  UNROLL for (int first = 0; first < DEPTH / 8; first += 32)
    if (int piece = first + lane(); piece < DEPTH / 8) s.x[piece] = x[piece];

  // Each mma waits for the one before, so the next stage is read in those gaps.
  float sums[4] = {};
  Fragments current = read_stage(s, 0);
  _Pragma("unroll 2") for (int step = 1; step < STEPS; step++) {
    __syncthreads();
    load_stage(s, rows, step - 1 + STAGES);
    Fragments next = read_stage(s, step);
    multiply(current, sums);
    current = next;
  }
  multiply(current, sums);
  if (lane() % 4 == 0) write_results(a, choice, first_output, sums);
}
