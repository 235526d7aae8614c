// The experts' grouped GEMM for Hopper, with 16-bit weights. grouped_gemm.py defines the macros.
//
// Weights are wgmma's first operand and tokens its second, whose size is free. So an expert's
// tokens are cut into equal tiles of up to TOKENS, and almost no padding is multiplied.
//
// The kernel is persistent, with three warpgroups to a block. The producer fills a ring of stages:
// TMA brings the weights, and its threads gather the tokens. The two consumers take tiles in turn
// ("ping-pong"), so that one multiplies while the other writes its results.
//
// With many tokens, the L2 cache's bandwidth is the limit. So a CLUSTER of two blocks takes
// neighbouring tiles in step, and each loads half of an operand for both. That is the weights,
// unless the GEMM before WRITES_SORTED: by expert, and not by choice. This one then READS_SORTED,
// so that TMA can bring the tokens, which are the larger operand.
#include "activations.cuh"
#include "grouped_gemm.cuh"

constexpr int STEP = 64, STEPS = DEPTH / STEP;      // a stage's part of the depth
constexpr int CHUNK = 16, CHUNKS = TOKENS / CHUNK;  // of tokens
// A tile has two halves of 64 rows of weights. If they are gated, the gate's are the first.
constexpr int TILE_OUTPUTS = GATED ? 64 : 128;
constexpr int COLUMNS = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS;  // of tiles
constexpr int PRODUCER = 2;                                           // the last warpgroup
constexpr int CLAIMS = 4;  // more than the tiles by which a block can lead the other
static_assert(CLUSTER == 1 || !STREAMS);

struct Arguments {
  TensorMap matrices, sorted_x;
  const uint4* x;
  uint4* out;
  const int *counts, *members;    // as in kernels/triton/experts_routing.py
  int* claims;                    // counts the tiles that blocks have claimed, from 0
  int experts, tokens, x_stride;  // the stride is in pieces of 16 bytes
};

struct alignas(16) Tile {
  int expert, first_output, first_member, size;  // past the last tile, the size is 0
  int first_row;                                 // among all choices, sorted by expert
  bool is_shared;                                // whether the cluster's tiles have one operand
};

// A row's 16-byte pieces are swizzled by its number, so that 8 rows' lie in different banks.
struct Stage {
  uint4 weights[2][64][8], x[TOKENS][8];
};

struct Shared {
  Stage stages[STAGES];
  uint4 results[2][2][CHUNK][16];  // each consumer's two latest chunks, as [token, output]
  Tile tiles[STAGES];              // that of each stage which starts one
  MBarrier full[STAGES], empty[STAGES], turns[2], has_claim[CLAIMS];
  int claimed[CLAIMS], is_over[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && DEPTH % STEP == 0);

typedef float Sums[2][TOKENS / 2];

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int thread_in_group() { return threadIdx.x % 128; }
DEVICE unsigned ceil_div(unsigned size, unsigned block) { return (size + block - 1) / block; }

DEVICE unsigned rank_in_cluster() { return blockIdx.x % CLUSTER; }

// An expert's last tile is repeated if that fills a cluster.
DEVICE unsigned tiles_of(unsigned count) {
  return ceil_div(ceil_div(count, TOKENS) * COLUMNS, CLUSTER) * CLUSTER;
}

// A place in the ring of stages.
struct Cursor {
  unsigned slot = 0, parity = 0;

  DEVICE void advance(unsigned stages) {
    slot += stages % STAGES, parity ^= stages / STAGES % 2;
    if (slot >= STAGES) slot -= STAGES, parity ^= 1;
  }
};

DEVICE int running_sum(int value) {
  UNROLL for (int gap = 1; gap < 32; gap *= 2)
    if (int earlier = __shfl_up_sync(~0u, value, gap); lane() >= gap) value += earlier;
  return value;
}

// One of the tiles of an expert with `count` tokens. Those in a run have the same shared operand.
DEVICE Tile cut_tile(int expert, int first_row, int count, unsigned number) {
  unsigned parts = ceil_div(count, TOKENS), chunks = ceil_div(count, CHUNK);
  unsigned own = min(number, parts * COLUMNS - 1), other = min(number ^ 1, parts * COLUMNS - 1);
  unsigned run = READS_SORTED ? COLUMNS : parts, part = READS_SORTED ? own / run : own % run;
  int first_output = (READS_SORTED ? own % run : own / run) * TILE_OUTPUTS;
  int first = part * chunks / parts * CHUNK, last = (part + 1) * chunks / parts * CHUNK;
  bool is_shared = CLUSTER > 1 && own / run == other / run;
  return {expert, first_output, first, min(last, count) - first, first_row + first, is_shared};
}

// Numbers the tiles by expert, so that those that run together share operands.
struct TileFinder {
  int first_expert = 0, tiles_before = 0, rows_before = 0;

  // A warp looks at 32 experts at once. `number` never goes down.
  DEVICE Tile find(const Arguments& a, int number) {
    for (; first_expert < a.experts; first_expert += 32) {
      int expert = first_expert + lane();
      int count = expert < a.experts ? a.counts[expert * COUNT_STRIDE] : 0;
      int end = tiles_before + running_sum(tiles_of(count));
      int last_row = READS_SORTED || WRITES_SORTED ? rows_before + running_sum(count) : 0;
      if (unsigned later = __ballot_sync(~0u, number < end)) {
        int owner = __ffs(later) - 1;
        count = __shfl_sync(~0u, count, owner), end = __shfl_sync(~0u, end, owner);
        int first_row = __shfl_sync(~0u, last_row, owner) - count;
        return cut_tile(first_expert + owner, first_row, count, number - end + tiles_of(count));
      }
      tiles_before = __shfl_sync(~0u, end, 31), rows_before = __shfl_sync(~0u, last_row, 31);
    }
    return {};
  }
};

// A tile's choices. In each chunk, eight threads serve a token, and so a warp serves four.
struct Members {
  int held[(CHUNKS + 7) / 8];

  DEVICE Members(const Arguments& a, const Tile& tile) {
    const int* members = a.members + (long long)tile.expert * a.tokens + tile.first_member;
    UNROLL for (int index = 0; index * 8 < CHUNKS; index++) {
      int token = (index * 8 + lane() / 4) * CHUNK + thread_in_group() / 32 * 4 + lane() % 4;
      held[index] = token < tile.size ? members[token] : -1;
    }
  }

  // This thread's choice in a chunk, or -1.
  DEVICE int in(int chunk) const {
    return __shfl_sync(~0u, held[chunk / 8], chunk % 8 * 4 + lane() / 8);
  }
};

// One thread starts a stage, whose barrier then expects its weights and `more_bytes`.
DEVICE void load_weights(const Arguments& a, Shared& s, int slot, const Tile& tile, int step,
                         int more_bytes) {
  auto& weights = s.stages[slot].weights;
  if (step == 0) s.tiles[slot] = tile;
  arrive_expecting(s.full[slot], sizeof weights + more_bytes);
  bool is_shared = CLUSTER > 1 && !READS_SORTED && tile.is_shared;
  UNROLL for (int box = 0; box < CLUSTER; box++) {  // in a cluster, a box is a half
    int row = tile.first_output + (GATED ? 0 : 64 * box);
    int matrix = GATED ? 2 * tile.expert + box : tile.expert;
    if (!is_shared || box == rank_in_cluster())
      copy_box(weights[box], a.matrices, step * STEP, row, matrix, s.full[slot], is_shared);
  }
}

DEVICE void load_tile(const Arguments& a, Shared& s, Cursor& at, const Tile& tile,
                      const Members& members) {
  int token = thread_in_group() / 8, piece = lane() % 8;
  const uint4* rows[CHUNKS];  // each starts one step early
  UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
    rows[chunk] = a.x + (long long)(members.in(chunk) / CHOICES_TO_A_ROW) * a.x_stride + piece - 8;
  _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, at.advance(1)) {
    Stage& stage = s.stages[at.slot];
    wait_for_phase(s.empty[at.slot], at.parity ^ 1);
    if (thread_in_group() == 0) load_weights(a, s, at.slot, tile, step, 0);
    // A token that is missing leaves junk, which reaches only its own sums.
    unsigned target = shared_address(&stage.x[token][piece ^ token % 8]);
    UNROLL for (int first = 0; first < TOKENS; first += CHUNK)
      advance_and_copy(target + first * 128, rows[first / CHUNK], first < tile.size - token);
    arrive_after_copies(s.full[at.slot]);
  }
}

// The same if it READS_SORTED. The first warp loads the weights, and the others the chunks.
DEVICE void load_sorted_tile(const Arguments& a, Shared& s, Cursor& at, const Tile& tile) {
  int chunks = ceil_div(tile.size, CHUNK), warp = warp_index() % 4;
  int blocks = tile.is_shared ? CLUSTER : 1, first = (warp - 1) * blocks + blockIdx.x % blocks;
  _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, at.advance(1)) {
    wait_for_phase(s.empty[at.slot], at.parity ^ 1);
    __syncwarp();
    if (!elected()) continue;
    if (warp == 0) {
      load_weights(a, s, at.slot, tile, step, chunks * CHUNK * STEP * 2);
    } else {
      arrive(s.full[at.slot]);
      for (int chunk = first; chunk < chunks; chunk += 3 * blocks)
        copy_box(s.stages[at.slot].x[chunk * CHUNK], a.sorted_x, step * STEP,
                 tile.first_row + chunk * CHUNK, 0, s.full[at.slot], tile.is_shared);
    }
  }
}

// Give all the cluster's producers the number that its first thread has claimed.
DEVICE int share_claim(Shared& s, unsigned round, int number) {
  unsigned slot = round % CLAIMS;
  if constexpr (CLUSTER == 1) {
    if (thread_in_group() == 0) s.claimed[slot] = number;
    sync_warpgroup(PRODUCER);
  } else {
    if (thread_in_group() == 0) {
      arrive_expecting(s.has_claim[slot], sizeof number);
      if (rank_in_cluster() == 0)
        UNROLL for (int rank = 0; rank < CLUSTER; rank++)
          send_to_block(s.claimed[slot], number, s.has_claim[slot], rank);
    }
    wait_for_phase(s.has_claim[slot], round / CLAIMS % 2);
  }
  return s.claimed[slot];
}

// Looks one tile ahead, and claims one more, so that the ring never waits for either.
DEVICE void produce(const Arguments& a, Shared& s) {
  TileFinder finder;
  Cursor at;
  Tile tile = finder.find(a, blockIdx.x);
  Members members(a, tile);
  for (int number = blockIdx.x + gridDim.x, round = 0; tile.size; round++) {
    Tile next = finder.find(a, number);
    Members its_members(a, next);
    if (!STREAMS && thread_in_group() == 0 && rank_in_cluster() == 0)
      number = atomicAdd(a.claims, CLUSTER);
    READS_SORTED ? load_sorted_tile(a, s, at, tile) : load_tile(a, s, at, tile, members);
    if (!STREAMS) number = share_claim(s, round, number) + rank_in_cluster() + gridDim.x;
    tile = next, members = its_members, number += gridDim.x;
  }
  wait_for_phase(s.empty[at.slot], at.parity ^ 1);  // a last stage says that no tile is left
  if (thread_in_group() == 0) s.tiles[at.slot] = tile;
  if (thread_in_group() == 0 && !READS_SORTED) arrive(s.full[at.slot]);
  if (lane() == 0 || !READS_SORTED) arrive(s.full[at.slot]);
  commit_copies();
  wait_for_copies<0>();
}

// A warp is done with a stage, which any of the cluster's producers may write.
DEVICE void release(Shared& s, unsigned slot) {
  if (lane() >= CLUSTER) return;
  if constexpr (CLUSTER == 1) arrive(s.empty[slot]);
  else arrive_in_block(s.empty[slot], lane());
}

// Multiply with the smallest wgmma that covers `size` tokens, of which there are at most N.
template <int N> DEVICE void multiply(Shared& s, Cursor& at, int consumer, int size, Sums& sums) {
  if constexpr (N > CHUNK)
    if (size <= N - CHUNK) return multiply<N - CHUNK>(s, at, consumer, size, sums);
  unsigned previous = 0;
  _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, at.advance(1)) {
    Stage& stage = s.stages[at.slot];
    auto weights = descriptor(stage.weights), x = descriptor(stage.x);
    wait_for_phase(s.full[at.slot], at.parity);
    if (step == STEPS - 1 && lane() == 0) arrive(s.turns[consumer ^ 1]);
    begin_wgmmas();
    UNROLL for (int piece = 0; piece < 8; piece += 2)
      UNROLL for (int half = 0; half < 2; half++)
        shared_wgmma<N>(sums[half], weights + half * 64 * 8 + piece, x + piece, piece || step);
    commit_wgmmas();
    wait_for_wgmmas<1>();
    if (step) release(s, previous);
    previous = at.slot;
  }
  wait_for_wgmmas<0>();
  UNROLL for (int index = 0; index < N; index++) pin(sums[index % 2][index / 2]);
  release(s, previous);
}

DEVICE float result(const Sums& sums, int half, int index) {
  return ACTIVATION(sums[half][index]) * (GATED ? sums[1][index] : 1);
}

// The sums are [output, token]. Shared memory turns them around, a chunk at a time.
DEVICE void write_results(const Arguments& a, Shared& s, int consumer, const Tile& tile,
                          const Members& members, const Sums& sums) {
  int held_token = lane() / 16 * 8 + lane() % 8;
  int held_piece = thread_in_group() / 32 * 2 + lane() / 8 % 2;
  int token = thread_in_group() / 8, piece = lane() % 8;
  sync_warpgroup(consumer);  // the last tile's results have been read
  UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
    if (chunk * CHUNK >= tile.size) break;
    auto& results = s.results[consumer][chunk % 2];
    UNROLL for (int half = 0; half < 2 - GATED; half++) {
      unsigned pairs[4];
      UNROLL for (int pair = 0, index = chunk * 8; pair < 4; pair++, index += 2)
        pairs[pair] = to_pair(result(sums, half, index), result(sums, half, index + 1));
      store_transposed(&results[held_token][half * 8 + (held_piece ^ held_token % 8)], pairs);
    }
    int row = members.in(chunk), member = chunk * CHUNK + token;
    if (WRITES_SORTED) row = member < tile.size ? tile.first_row + member : -1;
    sync_warpgroup(consumer);
    UNROLL for (int half = 0; half < 2 - GATED; half++) {
      int column = tile.first_output / 8 + half * 8 + piece;
      uint4 eight = results[token][half * 8 + (piece ^ token % 8)];
      if (row >= 0 && column < OUTPUTS / 8) a.out[(long long)row * (OUTPUTS / 8) + column] = eight;
    }
  }
}

// A consumer waits for its turn before its stages, whose barriers tell only a phase's parity.
DEVICE void consume(const Arguments& a, Shared& s, int consumer) {
  Cursor at;
  if (consumer) at.advance(STEPS);
  for (unsigned parity = !consumer;; parity ^= 1, at.advance(STEPS)) {
    wait_for_phase(s.turns[consumer], parity);
    if (s.is_over[consumer]) return;
    wait_for_phase(s.full[at.slot], at.parity);
    Tile tile = s.tiles[at.slot];
    tile.size = __shfl_sync(~0u, tile.size, 0);  // which tells the compiler that all lanes agree
    if (!tile.size) break;
    Members members(a, tile);
    Sums sums;
    multiply<TOKENS>(s, at, consumer, tile.size, sums);
    write_results(a, s, consumer, tile, members, sums);
  }
  if (lane() == 0) s.is_over[consumer ^ 1] = true, arrive(s.turns[consumer ^ 1]);
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
grouped_gemm(const __grid_constant__ Arguments a) {
  Shared& s = *(Shared*)shared;
  let_next_start();
  if (threadIdx.x == 0) {
    // All the producer's threads arrive, and the first also for TMA; or only its warps, if TMA
    // brings everything. A consumer's warps each do.
    constexpr int PRODUCERS = READS_SORTED ? 4 : 128 + 1;
    for (int slot = 0; slot < STAGES; slot++)
      init_barrier(s.full[slot], PRODUCERS), init_barrier(s.empty[slot], 4 * CLUSTER);
    for (MBarrier& barrier : s.has_claim) init_barrier(barrier, 1);
    init_barrier(s.turns[0], 4), init_barrier(s.turns[1], 4);
    s.is_over[0] = s.is_over[1] = false;
    show_copies_to_wgmma();  // the same fence shows the barriers to TMA
  }
  CLUSTER > 1 ? sync_cluster() : __syncthreads();
  wait_for_inputs();
  constexpr bool MOVES_REGISTERS = TOKENS > 96;  // for sums that don't fit in an equal share
  if (int group = warp_index() / 4; group == PRODUCER) {
    if constexpr (MOVES_REGISTERS) shrink_registers<56>();
    produce(a, s);
  } else {
    if constexpr (MOVES_REGISTERS) grow_registers<224>();
    consume(a, s, group);
  }
  if (CLUSTER > 1) sync_cluster();  // a block's barriers must outlast the other's arrivals
}
