// A GEMM for up to 8 tokens, by a dense matrix, by their experts', or by both in one launch.
// small_batch_gemm.py defines the macros.
//
// A block takes a few of a matrix's rows, which TMA streams in while the kernel before finishes.
// Its warps split their depth (split-K). Blocks are small and many, so they fill the card evenly.
//
// EXPERTS_DOWN reads the routing before its wait. That is safe, because EXPERTS_UP lets it start
// only after its own wait.
#include "activations.cuh"
#include "hopper.cuh"

constexpr int TOKENS = 8, TILES = (ROWS + 15) / 16, WARPS = THREADS / 32;
// A piece is 16 bytes of a row, and a step is four pieces. A round fills the shared memory.
constexpr int ROUND = WARPS * WARP_STEPS;
// If the rows are gated, the last 8 are the partners of the first, and meet them in one thread.
constexpr int BLOCK_OUTPUTS = GATED ? 8 : ROWS;
constexpr int ELSEWHERE = -1;  // as in kernels/triton/experts_routing.py
constexpr int ABSENT = -1;     // in place of a token's row

enum Role { DENSE, EXPERTS_UP, EXPERTS_DOWN };

struct Product {
  const uint4 *x, *weight;
  void* out;
  long long x_stride;  // in pieces
};

struct Arguments {
  Product dense, routed;  // beside experts, the dense matrix is the shared expert's
  const unsigned short* bias;
  const volatile int* experts;  // of each choice. Volatile, since L1 may hold an earlier layer's
  int tokens;
};

struct Shared {
  uint4 rows[ROWS][4 * (ROUND | 1)];  // an odd number of steps keeps two rows in different banks
  float4 sums[WARPS][TILES][32];
  MBarrier full;
  int expert;
  int out_rows[TOKENS];  // each token's row of the result: its own, or its choice of the expert
};
static_assert(sizeof(Shared) <= SHARED_BYTES && ROWS <= 32 && (ROWS == 16 || !GATED));

DEVICE int lane() { return threadIdx.x % 32; }

// Find the expert of choice `own`, and each token's choice of it. If an earlier choice has the same
// expert, its blocks serve this one too, so that no matrix is read twice.
DEVICE void find_choices(Shared& s, const Arguments& a, int own) {
  constexpr int PARTS = (TOKENS * CHOSEN + 31) / 32;
  int expert = a.experts[own], others[PARTS];
  UNROLL for (int part = 0, choice = lane(); part < PARTS; part++, choice += 32)
    others[part] = choice < a.tokens * CHOSEN ? a.experts[choice] : ELSEWHERE;
  if (lane() < TOKENS) s.out_rows[lane()] = ABSENT;
  __syncwarp();
  bool is_served = expert == ELSEWHERE;
  UNROLL for (int part = 0, choice = lane(); part < PARTS; part++, choice += 32)
    if (others[part] == expert && !is_served) {
      s.out_rows[choice / CHOSEN] = choice;
      is_served = choice < own;
    }
  is_served = __any_sync(~0u, is_served);
  if (lane() == 0) s.expert = is_served ? ELSEWHERE : expert;
}

// Add a warp's share of the depth to its sums. `x` is this lane's token, or null if it has none.
template <int DEPTH, int OUTPUTS>
DEVICE void multiply(Shared& s, const uint4* x, const uint4* weight, int first_output,
                     float sums[TILES][4]) {
  constexpr int STEPS = DEPTH / 32;
  int output = min(first_output + lane() % BLOCK_OUTPUTS, OUTPUTS - 1);
  const uint4* row = weight + (output + lane() / BLOCK_OUTPUTS * OUTPUTS) * (DEPTH / 8ll);
  int first_step = warp_index() * WARP_STEPS, first_piece = 4 * first_step + lane() % 4;
  _Pragma("unroll 1") for (int done = 0; done < STEPS; done += ROUND) {
    if (done) __syncthreads();
    if (threadIdx.x < ROWS) {
      int bytes = 64 * min(ROUND, STEPS - done);
      arrive_expecting(s.full, bytes);
      stream_bytes(s.rows[lane()], row + 4 * done, bytes, s.full);
    }
    wait_for_inputs();
    if (ROLE == EXPERTS_UP) let_next_start();

    int steps_left = STEPS % ROUND ? STEPS - done - first_step : WARP_STEPS;
    uint4 inputs[WARP_STEPS] = {};
    UNROLL for (int step = 0; step < WARP_STEPS; step++)
      if (x && step < steps_left) inputs[step] = x[4 * (done + step) + first_piece];
    wait_for_phase(s.full, done / ROUND % 2);
    // Taking a piece as it lies permutes both operands' depth alike, so no ldmatrix is needed.
    UNROLL for (int step = 0; step < WARP_STEPS; step++)
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        auto piece = [&](int first_row) {
          int row = first_row + lane() / 4;
          return step < steps_left && row < ROWS ? s.rows[row][4 * step + first_piece] : uint4{};
        };
        uint4 low = piece(16 * tile), high = piece(16 * tile + 8), in = inputs[step];
        unsigned left[] = {low.x, high.x, low.y, high.y, low.z, high.z, low.w, high.w};
        unsigned right[] = {in.x, in.y, in.z, in.w};
        mma(sums[tile], left, right), mma(sums[tile], left + 4, right + 2);
      }
  }
}

// The first warp adds up all the warps' sums, in their order.
template <int OUTPUTS>
DEVICE void write_results(Shared& s, void* out, const unsigned short* bias, int first_output,
                          float sums[TILES][4]) {
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    const float* own = sums[tile];
    s.sums[warp_index()][tile][lane()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  if (warp_index()) return;
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    float* total = sums[tile];
    UNROLL for (int warp = 1; warp < WARPS; warp++) {
      float4 part = s.sums[warp][tile][lane()];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    UNROLL for (int index = 0; index < (GATED ? 2 : 4); index++) {
      int row = s.out_rows[lane() % 4 * 2 + index % 2];
      int own = 16 * tile + index / 2 * 8 + lane() / 4, output = first_output + own;
      if (row == ABSENT || own >= ROWS || output >= OUTPUTS) continue;
      float y = ACTIVATION(total[index]) * (GATED ? total[index % 2 + 2] : 1);
      if (bias) y += to_float(bias[output]);
      if (FLOAT32_OUT) ((float*)out)[row * OUTPUTS + output] = y;
      else ((unsigned short*)out)[row * OUTPUTS + output] = to_pair(y, 0);
    }
  }
}

template <int DEPTH, int OUTPUTS>
DEVICE void compute_block(Shared& s, const Arguments& a, const Product& of, long long matrix,
                          int x_row, int block) {
  const uint4* x = x_row == ABSENT ? nullptr : of.x + x_row * of.x_stride;
  const uint4* weight = of.weight + matrix * (1 + GATED) * OUTPUTS * (DEPTH / 8);
  float sums[TILES][4] = {};
  multiply<DEPTH, OUTPUTS>(s, x, weight, block * BLOCK_OUTPUTS, sums);
  write_results<OUTPUTS>(s, of.out, a.bias, block * BLOCK_OUTPUTS, sums);
}

// The dense matrix's blocks come first, since they can load before the tokens are routed.
extern "C" __global__ void __launch_bounds__(THREADS)
small_batch_gemm(const __grid_constant__ Arguments a) {
  constexpr int DENSE_BLOCKS = (DENSE_OUTPUTS + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS;
  constexpr int EXPERT_BLOCKS = (ROUTED_OUTPUTS + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS;
  Shared& s = *(Shared*)shared;
  if (ROLE != EXPERTS_UP) let_next_start();
  if (threadIdx.x == 0) init_barrier(s.full, ROWS), show_copies_to_wgmma();  // a fence for TMA
  int token = lane() / 4, block = blockIdx.x - DENSE_BLOCKS;

  if constexpr (DENSE_BLOCKS > 0)
    if (ROLE == DENSE || block < 0) {
      if (threadIdx.x < TOKENS) s.out_rows[lane()] = lane() < a.tokens ? lane() : ABSENT;
      __syncthreads();
      int x_row = s.out_rows[token];
      return compute_block<DENSE_DEPTH, DENSE_OUTPUTS>(s, a, a.dense, 0, x_row, blockIdx.x);
    }
  if constexpr (ROLE != DENSE) {
    if (ROLE == EXPERTS_UP) wait_for_inputs(), let_next_start();
    if (warp_index() == 0) find_choices(s, a, block / EXPERT_BLOCKS);
    __syncthreads();
    if (s.expert == ELSEWHERE) {
      if (block == 0) wait_for_inputs();  // one must, even if every expert is on another rank
      return;
    }
    int choice = s.out_rows[token], x_row = ROLE == EXPERTS_UP && choice != ABSENT ? token : choice;
    block %= EXPERT_BLOCKS;
    compute_block<ROUTED_DEPTH, ROUTED_OUTPUTS>(s, a, a.routed, s.expert, x_row, block);
  }
}
