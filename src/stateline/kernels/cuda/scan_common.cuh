// What delta_net_scan.cu and mamba2_scan.cu share. scans.py defines the macros.
//
// A block walks D value channels through one span, which are whole heads of ROWS each. Its
// warpgroups work on different chunks at once: two scan, each with half of the state in registers;
// one prepares the next chunk's matrices; and one moves chunks in and out. So the inputs are read
// once, and only the result is written.
#pragma once
#include "scan.cuh"

constexpr int D = 128;                  // also a head's key channels
constexpr int CHUNK = 64;               // tokens
constexpr int PREPARER = 2, MOVER = 3;  // the warpgroups after the scan's
constexpr int HISTORY = TAPS - 1;       // the tokens before its own that a convolution reads

typedef unsigned short Half;

struct Span {  // as in kernels/step.py
  int row, first_token, size, first_scan_chunk, settled, start, folded, fold_to;
};

struct Tiles {  // as in kernels/arena.py
  char* arena;
  int first_slot, per_page, stride_bytes;
};

// Each kernel's `Arguments` start with these. Mamba-2's C, B and x are queries, keys and values.
struct ScanArguments {
  TensorMap query_map, key_map, value_map;  // for inner chunks
  const Half *query, *key, *value;
  Half* out;
  const uint4* factors;  // [chunk, head, 4, token], in float32
  const Span* spans;
  const int* table;
  Tiles states, scales, ring_values, ring_keys, ring_decays;
};

// A block's span and first head. Chunks start at positions that are multiples of CHUNK.
struct Work : Span {
  int head = blockIdx.x * (D / ROWS);

  DEVICE int chunks() const { return (start % CHUNK + size + CHUNK - 1) / CHUNK; }
  DEVICE int first_of(int chunk) const { return chunk * CHUNK - start % CHUNK; }
  DEVICE bool has(int index) const { return unsigned(index) < unsigned(size); }
  DEVICE long long token(int index) const { return first_token + index; }
  // An inner chunk has tokens of the span on both sides, and so is whole.
  DEVICE bool is_inner(int chunk) const {
    return first_of(chunk) >= HISTORY && first_of(chunk + 1) < size;
  }
  // The first channel of the block's, in a tensor with so many heads of D.
  DEVICE int channel_among(int heads) const { return blockIdx.x / (HEADS * ROWS / D / heads) * D; }
};

// 64 rows of 64 elements. A row's 16-byte pieces are swizzled by its number, as wgmma reads them.
struct alignas(1024) Square {
  uint4 pieces[CHUNK][8];

  DEVICE uint4& at(unsigned row, unsigned piece) { return pieces[row][piece ^ row % 8]; }
};

typedef Square Chunk[2];  // [half of the D channels][token][channel]

// Chunks take turns at the stages of each buffer and barrier.
template <class Stage, int COUNT> DEVICE Stage& stage_of(Stage (&stages)[COUNT], unsigned chunk) {
  return stages[chunk % COUNT];
}

template <int COUNT> DEVICE void init_barriers(MBarrier (&barriers)[COUNT], int arrivals) {
  for (MBarrier& barrier : barriers) init_barrier(barrier, arrivals);
}

template <int COUNT> DEVICE void wait_for_chunk(MBarrier (&barriers)[COUNT], unsigned chunk) {
  wait_for_phase(barriers[chunk % COUNT], chunk / COUNT % 2);
}

template <class Value, int COUNT> DEVICE void pin_all(Value (&values)[COUNT]) {
  UNROLL for (int index = 0; index < COUNT; index++) pin(values[index]);
}

DEVICE unsigned lane() { return unhoisted(threadIdx.x) % 32; }
DEVICE unsigned warp_in_group() { return unhoisted(threadIdx.x) / 32 % 4; }
DEVICE unsigned thread_in_group() { return threadIdx.x % 128; }

DEVICE float low_of(unsigned pair) {
  return BFLOAT16 ? __uint_as_float(pair << 16) : to_float(pair);
}

DEVICE float high_of(unsigned pair) {
  return BFLOAT16 ? __uint_as_float(pair & 0xFFFF0000) : to_float(pair >> 16);
}

// Where the tensor cores put the elements of a thread's sums, among its warp's 16 rows.
DEVICE unsigned row_of(int index) { return lane() / 4 + index / 2 % 2 * 8; }
DEVICE unsigned column_of(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }

// The factors of a pair of sums' columns.
DEVICE float2 by_column(const float* factors, int index) {
  return ((const float2*)factors + unhoisted(threadIdx.x % 4))[index / 4 * 4];
}

// A [16 x 16] block of a matrix, as `mma`'s first operand.
struct Block {
  unsigned pairs[4];

  // Zero all that isn't at least `gap` below the diagonal.
  DEVICE void keep_lower(int gap) {
    int below = row_of(0) - column_of(0) - gap;
    unsigned mask = below > 0 ? ~0u : below == 0 ? 0xFFFF : 0;
    pairs[0] &= mask, pairs[2] = 0, pairs[3] &= mask;
  }
};

// What this lane points to, to move a block with `load_matrices` or `store_matrices`.
DEVICE uint4* block_at(Square& square, int row, int column) {
  return &square.at(row * 16 + lane() % 16, column * 2 + lane() / 16);
}

// The same for `load_transposed` and `store_transposed`.
DEVICE uint4* transposed_block_at(Square& square, int row, int column) {
  return &square.at(row * 16 + lane() / 16 * 8 + lane() % 8, column * 2 + lane() / 8 % 2);
}

// Triangular matrices are zeroed once, and then only their lower blocks are written.
template <class Squares> DEVICE void clear(Squares& squares) {
  for (int piece = thread_in_group(); piece < sizeof squares / 16; piece += 128)
    ((uint4*)&squares)[piece] = {};
}

// The 16 channels that a step of wgmma takes.
DEVICE Descriptor channels(Chunk& chunk, int step) {
  return descriptor(chunk) + (step / 4 * sizeof(Square) + step % 4 * 32) / 16;
}

// Start the product of each of the left tokens with each of the right.
DEVICE void start_products(float* sums, Chunk& left, Chunk& right) {
  UNROLL for (int step = 0; step < D / 16; step++)
    square_wgmma(sums, channels(left, step), channels(right, step), step);
}

// In the scan, rows are value channels and columns are tokens or key channels. So each product is
// the next one's first operand, and stays in registers.
typedef float State[D / 2];
typedef float TokenSums[CHUNK / 2];
typedef unsigned TokenPairs[CHUNK / 4];

template <int COUNT> DEVICE void round_to_pairs(const float* sums, unsigned (&pairs)[COUNT]) {
  UNROLL for (int pair = 0; pair < COUNT; pair++)
    pairs[pair] = to_pair(sums[2 * pair], sums[2 * pair + 1]);
}

// Start what the state gives for each token's query, or key.
DEVICE void start_reading(TokenSums& sums, const unsigned* rounded_state, Chunk& tokens) {
  UNROLL for (int step = 0; step < D / 16; step++)
    square_wgmma(sums, rounded_state + 4 * step, channels(tokens, step), step);
  commit_wgmmas();
}

// Start to mix the tokens, by a matrix with a row for each one that results.
DEVICE void start_mixing(TokenSums& sums, const TokenPairs& pairs, Square& matrix, bool adds) {
  UNROLL for (int step = 0; step < CHUNK / 16; step++)
    square_wgmma(sums, pairs + 4 * step, descriptor(&matrix) + 2 * step, adds || step);
  commit_wgmmas();
}

// Start to add each token's value times its key to the state.
DEVICE void start_writing(State& state, const TokenPairs& values, Chunk& keys) {
  UNROLL for (int step = 0; step < CHUNK / 16; step++)
    UNROLL for (int half = 0; half < 2; half++)
      add_wgmma_by_rows(state + 32 * half, values + 4 * step, descriptor(&keys[half]) + 128 * step);
  commit_wgmmas();
}

constexpr int BLOCK_ROW = 16 * 8;  // pieces from a square's block to the one below

DEVICE void load_values(TokenPairs& pairs, Square& values) {
  const uint4* top = transposed_block_at(values, 0, warp_in_group());
  UNROLL for (int block = 0; block < CHUNK / 16; block++)
    load_transposed(pairs + 4 * block, top + block * BLOCK_ROW);
}

// A chunk's outputs take its values' place.
DEVICE void store_outputs(const TokenSums& out, Square& values) {
  uint4* top = transposed_block_at(values, 0, warp_in_group());
  UNROLL for (int block = 0; block < CHUNK / 16; block++) {
    Block rounded;
    round_to_pairs(out + 8 * block, rounded.pairs);
    store_transposed(top + block * BLOCK_ROW, rounded.pairs);
  }
}

// TMA loads the inner chunks. For all else, sixteen threads move a token, and each has the same
// piece of every eighth one.
struct Mover {
  static constexpr int TURNS = CHUNK / 8;
  const ScanArguments& a;
  const Work& work;
  unsigned first_row = thread_in_group() / 16, piece = threadIdx.x % 16;

  DEVICE uint4& own(Chunk& chunk, int turn) const {
    return (&chunk[piece / 8].at(first_row, piece % 8))[turn * 8 * 8];
  }

  // Tokens outside the span become zeros, as they may be another sequence's NaN.
  template <int STRIDE>
  DEVICE void load(Chunk& target, const Half* source, const TensorMap& map, int channel, int chunk,
                   MBarrier& barrier) const {
    if (work.is_inner(chunk)) {
      int half = warp_index() % 4, token = work.token(work.first_of(chunk));
      if (half < 2 && elected())
        copy_square(&target[half], map, token, channel + half * 64, barrier);
      return;
    }
    int first = unhoisted(work.first_of(chunk) + first_row);
    source += work.token(first) * STRIDE + channel + piece * 8;
    UNROLL for (int turn = 0; turn < TURNS; turn++)
      copy_async(&own(target, turn), source + turn * 8 * STRIDE, work.has(first + turn * 8));
  }

  // The queries and the factors come with them.
  template <class Shared> DEVICE void load_keys(Shared& s, unsigned chunk) const {
    if (chunk >= work.chunks()) return;
    MBarrier& barrier = stage_of(s.has_keys, chunk);
    load<KEY_STRIDE>(stage_of(s.keys, chunk), a.key, a.key_map, work.channel_among(KEY_HEADS),
                     chunk, barrier);
    load<QUERY_STRIDE>(stage_of(s.queries, chunk), a.query, a.query_map,
                       work.channel_among(QUERY_HEADS), chunk, barrier);
    long long first = ((long long)(work.first_scan_chunk + chunk) * HEADS + work.head) * CHUNK;
    if (unsigned own = thread_in_group(); own < D / ROWS * CHUNK)
      copy_async((uint4*)&stage_of(s.factors, chunk) + own, a.factors + first + own, true);
    arrive_after_copies(barrier);
  }

  template <class Shared> DEVICE void load_values(Shared& s, unsigned chunk) const {
    if (chunk >= work.chunks()) return;
    MBarrier& barrier = stage_of(s.has_values, chunk);
    load<VALUE_STRIDE>(stage_of(s.values, chunk), a.value, a.value_map,
                       work.channel_among(VALUE_HEADS * ROWS / D), chunk, barrier);
    arrive_after_copies(barrier);
  }

  DEVICE void store(const uint4& eight, int chunk, int turn) const {
    int first = work.first_of(chunk) + first_row;
    Half* target = a.out + (work.token(first) * HEADS + work.head) * ROWS + piece * 8;
    store_if(work.has(first + turn * 8), target + turn * 8 * HEADS * ROWS, eight);
  }
};
