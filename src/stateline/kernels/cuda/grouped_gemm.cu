// The experts' grouped GEMM for Hopper, with 16-bit weights. grouped_gemm.py defines the macros.
//
// Weights are wgmma's first operand and tokens its second, whose size is free. So an expert's
// tokens are cut into equal tiles of up to TOKENS, and almost no padding is multiplied.
//
// The kernel is persistent, with three warpgroups to a block. The producer fills a ring of stages:
// TMA brings the weights, and its threads gather the tokens. The two consumers take tiles in turn
// ("ping-pong"), so that one multiplies while the other writes its results.
#include "activations.cuh"
#include "grouped_gemm.cuh"

constexpr int STEP = 64, STEPS = DEPTH / STEP;      // a stage's part of the depth
constexpr int CHUNK = 16, CHUNKS = TOKENS / CHUNK;  // of tokens
// A tile has two halves of 64 rows of weights. If they are gated, the gate's are the first.
constexpr int TILE_OUTPUTS = GATED ? 64 : 128;
constexpr int COLUMNS = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS;  // of tiles
constexpr int PRODUCER = 2;                                           // the last warpgroup

struct Arguments {
  TensorMap matrices;
  const uint4* x;
  uint4* out;
  const int *counts, *members;    // as in kernels/triton/experts_routing.py
  int* claims;                    // counts the tiles that blocks have claimed, from 0
  int experts, tokens, x_stride;  // the stride is in pieces of 16 bytes
};

struct alignas(16) Tile {
  int expert, first_output, first_member, size;  // past the last tile, the size is 0
};

// A row's 16-byte pieces are swizzled by its number, so that 8 rows' lie in different banks.
struct Stage {
  uint4 weights[2][64][8], x[TOKENS][8];
};

struct Shared {
  Stage stages[STAGES];
  uint4 results[2][2][CHUNK][16];  // each consumer's two latest chunks, as [token, output]
  Tile tiles[STAGES];              // that of each stage which starts one
  MBarrier full[STAGES], empty[STAGES], turns[2];
  int claimed[2], is_over[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && DEPTH % STEP == 0);

typedef float Sums[2][TOKENS / 2];

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int thread_in_group() { return threadIdx.x % 128; }
DEVICE unsigned ceil_div(unsigned size, unsigned block) { return (size + block - 1) / block; }

// A place in the ring of stages.
struct Cursor {
  unsigned slot = 0, parity = 0;

  DEVICE void advance(unsigned stages) {
    slot += stages % STAGES, parity ^= stages / STAGES % 2;
    if (slot >= STAGES) slot -= STAGES, parity ^= 1;
  }
};

// Numbers the tiles by expert, then by column, so that those that run together share operands.
struct TileFinder {
  int first_expert = 0, tiles_before = 0;

  // A warp looks at 32 experts at once. `number` never goes down.
  DEVICE Tile find(const Arguments& a, int number) {
    for (; first_expert < a.experts; first_expert += 32) {
      int count = first_expert + lane() < a.experts ? a.counts[first_expert + lane()] : 0;
      int end = ceil_div(count, TOKENS) * COLUMNS;
      UNROLL for (int gap = 1; gap < 32; gap *= 2)
        if (int earlier = __shfl_up_sync(~0u, end, gap); lane() >= gap) end += earlier;
      end += tiles_before;
      if (unsigned later = __ballot_sync(~0u, number < end)) {
        int owner = __ffs(later) - 1;
        count = __shfl_sync(~0u, count, owner), end = __shfl_sync(~0u, end, owner);
        unsigned parts = ceil_div(count, TOKENS), chunks = ceil_div(count, CHUNK);
        unsigned own = number - end + parts * COLUMNS, part = own % parts;
        int first = part * chunks / parts * CHUNK, last = (part + 1) * chunks / parts * CHUNK;
        int first_output = own / parts * TILE_OUTPUTS;
        return {first_expert + owner, first_output, first, min(last, count) - first};
      }
      tiles_before = __shfl_sync(~0u, end, 31);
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

DEVICE void load_tile(const Arguments& a, Shared& s, Cursor& at, const Tile& tile,
                      const Members& members) {
  int token = thread_in_group() / 8, piece = lane() % 8;
  const uint4* rows[CHUNKS];  // each starts one step early
  UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
    rows[chunk] = a.x + (long long)(members.in(chunk) / CHOICES_TO_A_ROW) * a.x_stride + piece - 8;
  _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, at.advance(1)) {
    Stage& stage = s.stages[at.slot];
    wait_for_phase(s.empty[at.slot], at.parity ^ 1);
    if (thread_in_group() == 0) {
      if (step == 0) s.tiles[at.slot] = tile;
      arrive_expecting(s.full[at.slot], sizeof(stage.weights));
      copy_box(stage.weights, a.matrices, step * STEP, tile.first_output, tile.expert * (1 + GATED),
               s.full[at.slot]);
    }
    // A token that is missing leaves junk, which reaches only its own sums.
    unsigned target = shared_address(&stage.x[token][piece ^ token % 8]);
    UNROLL for (int first = 0; first < TOKENS; first += CHUNK)
      advance_and_copy(target + first * 128, rows[first / CHUNK], first < tile.size - token);
    arrive_after_copies(s.full[at.slot]);
  }
}

// Looks one tile ahead, and claims one more, so that the ring never waits for either.
DEVICE void produce(const Arguments& a, Shared& s) {
  TileFinder finder;
  Cursor at;
  Tile tile = finder.find(a, blockIdx.x);
  Members members(a, tile);
  for (int number = blockIdx.x + gridDim.x, round = 0; tile.size; round ^= 1) {
    Tile next = finder.find(a, number);
    Members its_members(a, next);
    if (!STREAMS && thread_in_group() == 0) number = atomicAdd(a.claims, 1);
    load_tile(a, s, at, tile, members);
    if (!STREAMS) {
      if (thread_in_group() == 0) s.claimed[round] = number;
      sync_warpgroup(PRODUCER);
      number = s.claimed[round] + gridDim.x;
    }
    tile = next, members = its_members, number += gridDim.x;
  }
  wait_for_phase(s.empty[at.slot], at.parity ^ 1);  // a last stage says that no tile is left
  if (thread_in_group() == 0) s.tiles[at.slot] = tile, arrive(s.full[at.slot]);
  arrive(s.full[at.slot]);
  commit_copies();
  wait_for_copies<0>();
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
    if (step && lane() == 0) arrive(s.empty[previous]);
    previous = at.slot;
  }
  wait_for_wgmmas<0>();
  UNROLL for (int index = 0; index < N; index++) pin(sums[index % 2][index / 2]);
  if (lane() == 0) arrive(s.empty[previous]);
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
    int choice = members.in(chunk);
    sync_warpgroup(consumer);
    UNROLL for (int half = 0; half < 2 - GATED; half++) {
      int column = tile.first_output / 8 + half * 8 + piece;
      uint4 eight = results[token][half * 8 + (piece ^ token % 8)];
      if (choice >= 0 && column < OUTPUTS / 8)
        a.out[(long long)choice * (OUTPUTS / 8) + column] = eight;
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
grouped_gemm(const __grid_constant__ Arguments a) {
  Shared& s = *(Shared*)shared;
  let_next_start();
  if (threadIdx.x == 0) {
    // All the producer's threads arrive, and the first also for TMA. A consumer's warps each do.
    for (int slot = 0; slot < STAGES; slot++)
      init_barrier(s.full[slot], 128 + 1), init_barrier(s.empty[slot], 4);
    init_barrier(s.turns[0], 4), init_barrier(s.turns[1], 4);
    s.is_over[0] = s.is_over[1] = false;
    show_copies_to_wgmma();  // the same fence shows the barriers to TMA
  }
  __syncthreads();
  wait_for_inputs();
  constexpr bool MOVES_REGISTERS = TOKENS > 96;  // for sums that don't fit in an equal share
  if (int group = warp_index() / 4; group == PRODUCER) {
    if constexpr (MOVES_REGISTERS) shrink_registers<56>();
    produce(a, s);
  } else {
    if constexpr (MOVES_REGISTERS) grow_registers<224>();
    consume(a, s, group);
  }
}
