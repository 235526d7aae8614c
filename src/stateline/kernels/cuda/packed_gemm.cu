// x @ matrix.T for a packed matrix, as a GEMV, a GEMM or the experts' grouped GEMM.
//
// Weights are the tensor cores' first operand, which may come from registers, so they are unpacked
// there and never stored. Tokens are the second, where as few as 8 will do.
//
// A block multiplies TOKENS tokens by some strips of 16 rows. Its warps form a grid of ROW_WARPS by
// DEPTH_WARPS, and in each stage of the pipeline a warp takes FRAGMENTS fragments of STRIPS strips.
// packed_gemm.py defines those, and the other macros.
#include "activations.cuh"
#include "unpack.cuh"

constexpr int THREADS = 32 * ROW_WARPS * DEPTH_WARPS;
constexpr int BLOCK_STRIPS = ROW_WARPS * STRIPS, BLOCK_ROWS = 16 * BLOCK_STRIPS;
constexpr int PARTS = GATED ? 2 : 1;  // a block has some of a gate's rows, and then their partners
constexpr int BLOCK_OUTPUTS = BLOCK_ROWS / PARTS;
constexpr int OCTETS = (TOKENS + 7) / 8;  // of tokens
constexpr int STAGE_FRAGMENTS = DEPTH_WARPS * FRAGMENTS, STAGE_COLUMNS = 64 * STAGE_FRAGMENTS;
constexpr int STAGE_GROUPS = (STAGE_COLUMNS + GROUP_SIZE - 1) / GROUP_SIZE;
constexpr int AHEAD = STAGES - 1 - WGMMA;  // a wgmma may still be reading the stage before

struct Arguments {
  const unsigned char *x, *codes, *scales, *zeros;
  const float* row_scales;
  const unsigned short* bias;
  void* out;
  const int *experts, *members, *tiles;  // as in kernels/triton/experts_routing.py
  int tokens, choices_to_a_row, x_stride, width, outputs, strips, fragments, groups;
};

struct alignas(WGMMA ? 1024 : 128) Stage {
  // A token's 16-byte pieces are swizzled by its number, so that 8 tokens' lie in different banks.
  unsigned char x[STAGE_FRAGMENTS][TOKENS][128];
  unsigned char codes[BLOCK_STRIPS][STAGE_FRAGMENTS * FRAGMENT_BYTES];
  unsigned char scales[BLOCK_STRIPS][STAGE_GROUPS * SCALE_BYTES];
  unsigned char zeros[BLOCK_STRIPS][HAS_ZEROS ? STAGE_GROUPS * ZERO_BYTES : 16];
};

// Afterwards, the same memory turns the sums around and adds up the DEPTH_WARPS parts of each.
typedef float Partials[DEPTH_WARPS][TOKENS][BLOCK_ROWS + 4];  // padded against bank conflicts
typedef float Sums[STRIPS][4 * OCTETS];

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && sizeof(Partials) <= SHARED_BYTES);

// A block's tokens, which all have one expert.
struct Tile {
  int expert = 0, first, size;
  const int* members = nullptr;

  DEVICE Tile(const Arguments& a) {
    int index = blockIdx.z * gridDim.x + blockIdx.x;
    if (!GROUPED) {
      first = index * TOKENS, size = a.tokens - first;
    } else if (TOKENS == 1) {
      expert = a.experts[index], first = index, size = expert >= 0;  // or it's another rank's
    } else {
      expert = a.tiles[3 * index], first = a.tiles[3 * index + 1], size = a.tiles[3 * index + 2];
      members = a.members + (long long)expert * a.tokens;
    }
    size = min(size, TOKENS);
  }

  DEVICE int output_row(int token) const {
    return GROUPED && TOKENS > 1 ? members[first + token] : first + token;
  }
};

// Copies one stage after another of a tensor that has a run of bytes for each strip.
template <int BYTES> struct StripCopier {
  static constexpr int PIECES = BLOCK_STRIPS * BYTES / 16, TURNS = (PIECES - 1) / THREADS + 1;
  const unsigned char* tensor;
  int strip_bytes;
  unsigned starts[TURNS];

  DEVICE StripCopier(const Arguments& a, int expert, const unsigned char* stack, int strip_bytes)
      : tensor(stack + (long long)expert * a.strips * strip_bytes), strip_bytes(strip_bytes) {
    constexpr int OWN = BLOCK_STRIPS / PARTS;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      int byte = 16 * (turn * THREADS + threadIdx.x), strip = byte / BYTES;
      strip = strip / OWN * (a.strips / PARTS) + blockIdx.y * OWN + strip % OWN;
      starts[turn] = unsigned(min(strip, a.strips - 1)) * strip_bytes + byte % BYTES;
    }
  }

  DEVICE void copy(unsigned char (&target)[BLOCK_STRIPS][BYTES], int offset) const {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      unsigned piece = turn * THREADS + threadIdx.x;
      if (PIECES % THREADS && piece >= PIECES) break;
      bool inside = offset + int(16 * piece % BYTES) < strip_bytes;
      copy_async((unsigned char*)target + 16 * piece, tensor + offset + starts[turn], inside);
    }
  }
};

// Copies the tile's tokens. Those that it lacks stay garbage, which reaches only their own sums.
struct TokenCopier {
  static constexpr int WIDE = STAGE_COLUMNS / 8, TURNS = (TOKENS * WIDE - 1) / THREADS + 1;
  static_assert(THREADS % WIDE == 0, "a thread copies the same piece of every token");
  const unsigned char* sources[TURNS];
  int size, width, piece = threadIdx.x % WIDE;

  DEVICE static int token(int turn) { return threadIdx.x / WIDE + turn * (THREADS / WIDE); }

  DEVICE TokenCopier(const Arguments& a, const Tile& tile) : size(tile.size), width(a.width) {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      int row = tile.output_row(min(token(turn), size - 1)) / (GROUPED ? a.choices_to_a_row : 1);
      sources[turn] = a.x + 2ll * row * a.x_stride + 16 * piece;
    }
  }

  DEVICE void copy(Stage& stage, unsigned column) const {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      int swizzled = (piece ^ token(THREADS / WIDE % 8 ? turn : 0)) & 7;
      if (token(turn) < size)
        copy_async(&stage.x[piece / 8][token(turn)][16 * swizzled], sources[turn] + 2 * column,
                   column + 8 * piece < width);
    }
  }
};

DEVICE int row_warp() { return warp_index() % ROW_WARPS; }
DEVICE int depth_warp() { return DEPTH_WARPS > 1 ? warp_index() / ROW_WARPS : 0; }

DEVICE void multiply(Sums& sums, const Stage& stage, int first_strip, int first_fragment) {
  UNROLL for (int turn = 0; turn < FRAGMENTS; turn++) {
    int fragment = first_fragment + turn;
#if !WGMMA
    unsigned inputs[OCTETS][8];
    UNROLL for (int half = 0; half < 2 * OCTETS; half++) {
      int token = (half / 2 * 8 + threadIdx.x % 8) % TOKENS;
      int swizzled = (half % 2 * 4 + threadIdx.x / 8 % 4) ^ token % 8;
      load_matrices(&inputs[half / 2][half % 2 * 4], &stage.x[fragment][token][16 * swizzled]);
    }
#endif
    UNROLL for (int own = 0; own < STRIPS; own++) {
      int strip = first_strip + own;
      unsigned weights[4][4];
      unpack(weights, stage.codes[strip] + fragment * FRAGMENT_BYTES, stage.scales[strip],
             stage.zeros[strip], 64 * fragment);
#if WGMMA
      UNROLL for (int index = 0; index < 16; index++) pin(weights[index / 4][index % 4]);
      begin_wgmmas();
      UNROLL for (int step = 0; step < 4; step++)
        wgmma(sums[own], weights[step], &stage.x[fragment][0][32 * step]);
      commit_wgmmas();
      wait_for_wgmmas<1>();  // these run while the next fragment is unpacked
#else
      UNROLL for (int step = 0; step < 4; step++)
        UNROLL for (int octet = 0; octet < OCTETS; octet++)
          mma(&sums[own][4 * octet], weights[step], &inputs[octet][2 * step]);
#endif
    }
  }
}

// Wait for the wgmmas, which write the sums without the compiler's knowing.
DEVICE void settle(Sums& sums) {
#if WGMMA
  wait_for_wgmmas<0>();
  UNROLL for (int own = 0; own < STRIPS; own++)
    UNROLL for (int index = 0; index < 4 * OCTETS; index++) pin(sums[own][index]);
#endif
}

DEVICE void store(void* out, long long at, const float (&y)[4], int count, bool aligned) {
  if (!FLOAT32_OUT && aligned) {
    *(uint2*)((unsigned short*)out + at) = {to_pair(y[0], y[1]), to_pair(y[2], y[3])};
    return;
  }
  UNROLL for (int index = 0; index < 4; index++) {
    if (index >= count) break;
    if (FLOAT32_OUT) ((float*)out)[at + index] = y[index];
    else ((unsigned short*)out)[at + index] = to_pair(y[index], 0);
  }
}

// Scale the sums, add the bias, apply the activation and store. A thread takes 4 outputs.
DEVICE void finish(const Arguments& a, const Tile& tile, const Sums& sums) {
  Partials& partials = *(Partials*)shared;
  int first_strip = row_warp() * STRIPS, own_part = depth_warp();
  __syncthreads();
  UNROLL for (int own = 0; own < STRIPS; own++) {
    UNROLL for (int index = 0; index < 4 * OCTETS; index++) {
      int row = 16 * (first_strip + own) + index / 2 % 2 * 8 + threadIdx.x % 32 / 4;
      int token = index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
      if (token < TOKENS) partials[own_part][token][row] = sums[own][index];
    }
  }
  constexpr int WIDE = BLOCK_OUTPUTS / 4, AT_ONCE = THREADS / WIDE;
  int row = threadIdx.x % WIDE * 4, output = blockIdx.y * BLOCK_OUTPUTS + row;
  const float* row_scales = a.row_scales + tile.expert * PARTS * a.outputs;
  float scales[PARTS][4], bias[4];
  UNROLL for (int index = 0; index < 4; index++) {
    int at = min(output + index, a.outputs - 1);
    bias[index] = a.bias ? to_float(a.bias[at]) : 0;
    UNROLL for (int part = 0; part < PARTS; part++)
      scales[part][index] = row_scales[part * a.outputs + at] * UNPACKED_SCALE;
  }
  __syncthreads();
  if (threadIdx.x >= AT_ONCE * WIDE || output >= a.outputs) return;
  for (int token = threadIdx.x / WIDE; token < tile.size; token += AT_ONCE) {
    float totals[PARTS][4] = {}, y[4];
    UNROLL for (int piece = 0; piece < PARTS * DEPTH_WARPS; piece++) {
      int part = piece % PARTS;
      float4 four = *(float4*)&partials[piece / PARTS][token][part * BLOCK_OUTPUTS + row];
      totals[part][0] += four.x, totals[part][1] += four.y;
      totals[part][2] += four.z, totals[part][3] += four.w;
    }
    UNROLL for (int index = 0; index < 4; index++) {
      y[index] = ACTIVATION(totals[0][index] * scales[0][index] + bias[index]);
      if (GATED) y[index] *= totals[PARTS - 1][index] * scales[PARTS - 1][index];
    }
    long long at = (long long)tile.output_row(token) * a.outputs + output;
    store(a.out, at, y, a.outputs - output, a.outputs % 4 == 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) packed_gemm(Arguments a) {
  let_next_start();
  if (GROUPED) wait_for_inputs();  // routing says which weights to read
  Tile tile(a);
  if (tile.size <= 0) return;
  StripCopier<sizeof(Stage::codes[0])> codes(a, tile.expert, a.codes, a.fragments * FRAGMENT_BYTES);
  StripCopier<sizeof(Stage::scales[0])> scales(a, tile.expert, a.scales, a.groups * SCALE_BYTES);
  StripCopier<sizeof(Stage::zeros[0])> zeros(a, tile.expert, a.zeros, a.groups * ZERO_BYTES);
  TokenCopier tokens(a, tile);
  auto copy_weights = [&](Stage& stage, unsigned column) {
    codes.copy(stage.codes, column / 64 * FRAGMENT_BYTES);
    scales.copy(stage.scales, column / GROUP_SIZE * SCALE_BYTES);
    if (HAS_ZEROS) zeros.copy(stage.zeros, column / GROUP_SIZE * ZERO_BYTES);
  };

  Stage* stages = (Stage*)shared;
  for (int slot = 0; slot < AHEAD; slot++) copy_weights(stages[slot], slot * STAGE_COLUMNS);
  if (!GROUPED) wait_for_inputs();
  for (int slot = 0; slot < AHEAD; slot++) {
    tokens.copy(stages[slot], slot * STAGE_COLUMNS);
    commit_copies();
  }

  Sums sums = {};
  int first_strip = row_warp() * STRIPS, first_fragment = depth_warp() * FRAGMENTS;
  int column = 0, ready = 0, vacant = AHEAD;
  _Pragma("unroll 1") do {
    wait_for_copies<AHEAD - 1>();
#if WGMMA
    show_copies_to_wgmma();
#endif
    __syncthreads();
    if (int later = column + AHEAD * STAGE_COLUMNS; later < a.width) {
      copy_weights(stages[vacant], later);
      tokens.copy(stages[vacant], later);
    }
    commit_copies();
    multiply(sums, stages[ready], first_strip, first_fragment);
    ready = ready == STAGES - 1 ? 0 : ready + 1;
    vacant = vacant == STAGES - 1 ? 0 : vacant + 1;
  } while ((column += STAGE_COLUMNS) < a.width);
  wait_for_copies<0>();
  settle(sums);
  finish(a, tile, sums);
}
