// Causal attention for multi-token spans on Hopper, by the method of FlashAttention 3.
//
// A tile is one chunk of 64 positions for CONSUMERS heads that share keys. Thread blocks stay
// resident, and take tiles from a work list that has the longest first. In each, one warp (the
// producer) copies queries, keys and values by TMA, and a warpgroup for each head (a consumer)
// multiplies them. One consumer's softmax overlaps another's GEMMs. The CLUSTER thread blocks of a
// cluster take the same chunk, for more heads of the same keys, and share their copies of those.
// prefill_attention.py defines the macros.
#include "prefill_attention.cuh"

#define MINUS_INFINITY -__int_as_float(0x7F800000)

constexpr int THREADS = 128 * (1 + CONSUMERS), CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
constexpr int QUERIES = 64;   // of a chunk
constexpr int BOX_KEYS = 16;  // to one copy: the smallest page
constexpr int BOXES = KEYS / BOX_KEYS;
constexpr int TILES_TO_A_CHUNK = HEADS / (CONSUMERS * CLUSTER);
// A weight may reach 2 to this power before its row is rescaled, which is then seldom needed.
constexpr float SLACK = 8;

// Shared memory holds heads as atoms of 8 tokens by 64 channels, in the 128-byte swizzle. Keys and
// values are [octet of tokens][atom], so that a page is one piece. Queries are [atom][octet].
constexpr int ATOMS = D / 64, ATOM_BYTES = 1024, OCTET_BYTES = ATOMS * ATOM_BYTES;
constexpr int STAGE_BYTES = KEYS * D * 2, HEAD_BYTES = QUERIES * D * 2;

// An entry of the work list. Position p is the step's token `token_offset + p`.
struct alignas(16) Chunk {
  int row, token_offset, start, end;

  DEVICE int boundary() const { return (end - 1) & -QUERIES; }
};

struct WorkList {
  unsigned tiles_taken, count;
  Chunk chunks[1];
};

struct Arguments {
  TensorMap queries, keys, values;
  const int* table;
  WorkList* work;
  unsigned short* out;
  int table_width;
  float scale;  // of scores, for a softmax in base 2
};

struct Shared {
  unsigned char stages[STAGES][STAGE_BYTES];
  unsigned char queries[CONSUMERS][HEAD_BYTES];
  Chunk chunk;  // with `first_head`, the tile of those queries. It ends at 0 if there is none
  int first_head, next_tiles[2];
  unsigned long long full[STAGES], empty[STAGES], queries_full, queries_empty, next_tile_known;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& memory() { return *reinterpret_cast<Shared*>(shared); }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }

// A place in the ring of stages. Blocks of keys and of values pass through it in the order of
// their use: K0, K1, V0, K2, V1 and so on.
struct Stage {
  int index = 0, parity = 0;

  DEVICE unsigned data() const { return shared_address(memory().stages) + index * STAGE_BYTES; }
  DEVICE unsigned full() const { return shared_address(memory().full) + index * 8; }
  DEVICE unsigned empty() const { return shared_address(memory().empty) + index * 8; }

  DEVICE Stage advance() {
    Stage before = *this;
    if (++index == STAGES) index = 0, parity ^= 1;
    return before;
  }
};

struct Producer {
  const Arguments& a;
  Stage next;
  int parity = 0;  // of the count of tiles so far

  DEVICE void run() {
    int tiles = a.work->count * TILES_TO_A_CHUNK;
    for (int tile = blockIdx.x / CLUSTER; tile < tiles; tile = take_tile(tiles), parity ^= 1) {
      Chunk chunk = a.work->chunks[tile / TILES_TO_A_CHUNK];
      int first_head = (tile % TILES_TO_A_CHUNK * CLUSTER + cluster_rank()) * CONSUMERS;
      int atom = first_head / (HEADS / KV_HEADS) * ATOMS, page = find_page(chunk, 0), key = 0;
      copy_block(a.keys, atom, key, page);
      copy_queries(chunk, first_head);
      for (; key + KEYS < chunk.end; key += KEYS) {
        int next_page = find_page(chunk, key + KEYS);
        copy_block(a.keys, atom, key + KEYS, next_page);
        copy_block(a.values, atom, key, page);
        page = next_page;
      }
      copy_block(a.values, atom, key, page);
    }
    wait_for_phase(shared_address(&memory().queries_empty), parity ^ 1);
    if (elected()) memory().chunk.end = 0, arrive(shared_address(&memory().queries_full));
  }

  // A cluster's first producer takes the next tile, and tells the others. It does so once for each
  // tile, so the counter wraps to zero for the next layer.
  DEVICE int take_tile(int tiles) const {
    int tile = 0;
    if (lane() == 0 && cluster_rank() == 0)
      tile = gridDim.x / CLUSTER + atomicInc(&a.work->tiles_taken, tiles - 1);
    if (CLUSTER > 1 && lane() == 0) {
      unsigned known = shared_address(&memory().next_tile_known);
      int* slot = &memory().next_tiles[parity];
      if (cluster_rank() == 0)
        for (int rank = 0; rank < CLUSTER; rank++) store_in_block(shared_address(slot), rank, tile);
      fence_cluster();
      for (int rank = 0; rank < CLUSTER; rank++) arrive_in_block(known, cluster_rank() ^ rank);
      wait_for_phase(known, parity);
      fence_cluster();
      tile = *slot;
    }
    return __shfl_sync(~0u, tile, 0);
  }

  // Each lane finds the page of one box. Past the end it is -1, which TMA reads as zeros.
  DEVICE int find_page(const Chunk& chunk, int first_key) const {
    unsigned key = first_key + lane() * BOX_KEYS;
    const int* pages = a.table + (long long)chunk.row * a.table_width;
    return lane() < BOXES && key < chunk.end ? pages[key / PAGE_TOKENS] : -1;
  }

  // Each producer of a cluster copies its share of the boxes, for all.
  DEVICE void copy_block(const TensorMap& map, int atom, unsigned first_key, int lanes_page) {
    Stage stage = next.advance();
    wait_for_phase(stage.empty(), stage.parity ^ 1);
    if (elected()) arrive_expecting(stage.full(), STAGE_BYTES);
    UNROLL for (int turn = 0; turn * CLUSTER < BOXES; turn++) {
      int box = turn * CLUSTER + cluster_rank(), page = __shfl_sync(~0u, lanes_page, box);
      int octet = (first_key + box * BOX_KEYS) % PAGE_TOKENS / 8;
      unsigned target = stage.data() + box * 2 * OCTET_BYTES;
      if (box < BOXES && elected())
        copy_box<CLUSTER>(target, map, {0, 0, atom, octet, page}, stage.full());
    }
  }

  // Rows outside the span get other tokens' queries, and their results are dropped.
  DEVICE void copy_queries(const Chunk& chunk, int first_head) const {
    unsigned full = shared_address(&memory().queries_full);
    wait_for_phase(shared_address(&memory().queries_empty), parity ^ 1);
    if (elected()) {
      memory().chunk = chunk, memory().first_head = first_head;
      arrive_expecting(full, CONSUMERS * HEAD_BYTES);
      int token = chunk.token_offset + chunk.boundary();
      copy_box<1>(shared_address(memory().queries), a.queries, {0, token, 0, first_head, 0}, full);
    }
  }
};

// How wgmma finds an operand: the bytes between its atoms along the channels, and along the tokens.
DEVICE unsigned long long descriptor(unsigned address, int atom_stride, int octet_stride) {
  constexpr unsigned long long SWIZZLED_128 = 1ull << 62;
  unsigned low = (address & 0x3FFFF) >> 4 | atom_stride >> 4 << 16;
  return SWIZZLED_128 | (unsigned long long)(octet_stride >> 4) << 32 | low;
}

DEVICE unsigned long long moved(unsigned long long descriptor, int bytes) {
  return descriptor >> 32 << 32 | unsigned(descriptor) + (bytes >> 4);
}

template <typename T, int COUNT> DEVICE void pin_all(T (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) pin(values[i]);
}

// One head of one tile. A thread has two rows, 8 apart, and 2 of every 8 columns: element i of
// `scores` or `totals` is in row i / 2 % 2, and column i / 4 * 8 + lane % 4 * 2 + i % 2.
struct Attention {
  const int consumer, first_row;  // of the warp
  const float scale;
  unsigned queries[D / 4], weights[KEYS / 4];
  float scores[KEYS / 2], totals[D / 2], largest[2], mass[2], kept[2];

  DEVICE Attention(int consumer, int first_row, float scale)
      : consumer(consumer), first_row(first_row), scale(scale) {
    UNROLL for (int i = 0; i < D / 2; i++) totals[i] = 0;
    UNROLL for (int row = 0; row < 2; row++) largest[row] = -1e30f, mass[row] = 0;
    if (!QUERIES_IN_REGISTERS) return;
    const unsigned char* row = memory().queries[consumer] + (first_row + lane() % 16) * 128;
    UNROLL for (int channel = 0; channel < D; channel += 16) {
      int piece = (channel % 64 / 8 + lane() / 16) ^ lane() % 8;
      load_matrices(queries + channel / 4, row + channel / 64 * QUERIES * 128 + piece * 16);
    }
  }

  DEVICE void start_scores(Stage keys) {
    auto of_queries = descriptor(shared_address(memory().queries[consumer]), 16, ATOM_BYTES);
    auto of_keys = descriptor(keys.data(), 16, OCTET_BYTES);
    pin_all(scores);
    begin_wgmmas();
    UNROLL for (int channel = 0; channel < D; channel += 16) {
      int atom = channel / 64, within = channel % 64 * 2;
      auto b = moved(of_keys, atom * ATOM_BYTES + within);
      if (QUERIES_IN_REGISTERS) wgmma_scores(scores, queries + channel / 4, b, channel);
      else wgmma_scores(scores, moved(of_queries, atom * QUERIES * 128 + within), b, channel);
    }
    commit_wgmmas();
  }

  DEVICE void start_totals(Stage values) {
    auto of_values = descriptor(values.data(), ATOM_BYTES, OCTET_BYTES);
    pin_all(totals), pin_all(weights);
    begin_wgmmas();
    UNROLL for (int key = 0; key < KEYS; key += 16)
      wgmma_totals(totals, weights + key / 4, moved(of_values, key / 8 * OCTET_BYTES));
    commit_wgmmas();
  }

  // Turn the scores into weights, in place. The chunk begins `ahead` keys into this block.
  DEVICE void softmax(int ahead) {
    pin_all(scores);
    if (ahead < KEYS) {
      int last_seen = ahead + first_row + lane() / 4 - lane() % 4 * 2;
      UNROLL for (int i = 0; i < KEYS / 2; i++)
        if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last_seen) scores[i] = MINUS_INFINITY;
    }
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (int i = 4; i < KEYS / 2; i++) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
    UNROLL for (int row = 0; row < 2; row++) {
      float peak = fmaxf(peaks[2 * row], peaks[2 * row + 1]);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2)) * scale;
      peak = peak > largest[row] + SLACK ? peak : largest[row];
      kept[row] = fast_exp2(largest[row] - peak), largest[row] = peak;
      mass[row] *= kept[row];
    }
    UNROLL for (int i = 0; i < KEYS / 2; i++) {
      scores[i] = fast_exp2(scores[i] * scale - largest[i / 2 % 2]);
      mass[i / 2 % 2] += scores[i];
    }
    pin_all(scores);
  }

  // A GEMM's sums are laid out as the next one's first operand.
  DEVICE void round_weights() {
    UNROLL for (int i = 0; i < KEYS / 4; i++)
      weights[i] = to_pair(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE void rescale_totals() {
    pin_all(totals);
    if (__any_sync(~0u, kept[0] != 1 || kept[1] != 1))
      UNROLL for (int i = 0; i < D / 2; i++) totals[i] *= kept[i / 2 % 2];
  }

  DEVICE void store(unsigned short* out, const Chunk& chunk, int head) {
    pin_all(totals);
    UNROLL for (int row = 0; row < 2; row++) {
      float sum = mass[row] + __shfl_xor_sync(~0u, mass[row], 1);
      float share = __fdividef(1, sum + __shfl_xor_sync(~0u, sum, 2));
      int position = chunk.boundary() + first_row + lane() / 4 + 8 * row;
      long long token = chunk.token_offset + position;
      uint4* target = reinterpret_cast<uint4*>(out + (token * HEADS + head) * D) + lane() % 4;
      UNROLL for (int piece = 0; piece < D / 8; piece += 4) {
        unsigned pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const float* pair = totals + 4 * (piece + i) + 2 * row;
          pairs[i] = to_pair(pair[0] * share, pair[1] * share);
        }
        transpose_among_four_lanes(pairs);  // so that each stores 16 bytes
        if (position >= chunk.start && position < chunk.end)
          target[piece] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

  static DEVICE void transpose_among_four_lanes(unsigned (&pairs)[4]) {
    UNROLL for (int bit = 1; bit <= 2; bit++) {
      UNROLL for (int low = 0; low < 4; low++) {
        if (low & bit) continue;
        bool upper = lane() & bit;
        unsigned given = __shfl_xor_sync(~0u, upper ? pairs[low] : pairs[low + bit], bit);
        pairs[low] = upper ? given : pairs[low];
        pairs[low + bit] = upper ? pairs[low + bit] : given;
      }
    }
  }
};

struct Consumer {
  const Arguments& a;
  const int index, first_row;
  Stage next;

  DEVICE void run() {
    if (index == CONSUMERS - 1) pass_turn();
    for (int parity = 0;; parity ^= 1) {
      wait_for_phase(shared_address(&memory().queries_full), parity);
      Chunk chunk = memory().chunk;
      chunk.end = __shfl_sync(~0u, chunk.end, 0);  // as in `warp_index`
      if (!chunk.end) return;
      attend(chunk, memory().first_head + index);
    }
  }

  DEVICE void attend(const Chunk& chunk, int head) {
    Attention attention(index, first_row, a.scale);
    Stage keys = wait_for_stage();
    attention.start_scores(keys);
    wait_for_wgmmas<0>();
    release(keys);
    attention.softmax(chunk.boundary());
    attention.round_weights();

    int key = KEYS;
    for (; key < chunk.end; key += KEYS) {
      keys = wait_for_stage();
      take_turn();
      attention.start_scores(keys);
      Stage values = wait_for_stage();  // of the block before
      attention.start_totals(values);
      pass_turn();
      wait_for_wgmmas<1>();
      release(keys);
      attention.softmax(chunk.boundary() - key);
      wait_for_wgmmas<0>();
      release(values);
      attention.round_weights();
      attention.rescale_totals();
    }

    // No sooner, even for queries in registers: an arrival doesn't order their loads before the
    // next copy, but their use by a GEMM does.
    release_queries();
    Stage values = wait_for_stage();
    clear_unwritten(values, chunk.end - (key - KEYS));
    attention.start_totals(values);
    wait_for_wgmmas<0>();
    release(values);
    attention.store(a.out, chunk, head);
  }

  // The rest of the last box may hold NaN, which a weight of zero would not remove.
  DEVICE void clear_unwritten(Stage values, unsigned written) const {
    if (written % BOX_KEYS == 0) return;
    unsigned key = written / BOX_KEYS * BOX_KEYS + threadIdx.x % 128 / 8;
    unsigned char* row = memory().stages[values.index] + key / 8 * OCTET_BYTES + key % 8 * 128;
    UNROLL for (int atom = 0; atom < ATOMS; atom++)
      if (key >= written) reinterpret_cast<uint4*>(row + atom * ATOM_BYTES)[lane() % 8] = {};
    show_copies_to_wgmma();
    wait_at(1 + CONSUMERS + index, 128);
  }

  DEVICE Stage wait_for_stage() {
    wait_for_phase(next.full(), next.parity);
    return next.advance();
  }

  DEVICE void release(Stage stage) const {
    if (CLUSTER == 1 && lane() == 0) arrive(stage.empty());
    if (CLUSTER > 1 && lane() < CLUSTER) arrive_in_block(stage.empty(), lane());
  }

  DEVICE void release_queries() const {
    __syncwarp();
    if (lane() == 0) arrive(shared_address(&memory().queries_empty));
  }

  // Consumers start their GEMMs in turn, so that one's softmax falls beside another's GEMMs.
  DEVICE void take_turn() const { wait_at(1 + index, 256); }
  DEVICE void pass_turn() const { pass_by(1 + (index + 1) % CONSUMERS, 256); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
prefill_attention(const __grid_constant__ Arguments a) {
  let_next_start();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) {
      init_barrier(shared_address(memory().full + stage), 1);
      init_barrier(shared_address(memory().empty + stage), CLUSTER * CONSUMER_WARPS);
    }
    init_barrier(shared_address(&memory().queries_full), 1);
    init_barrier(shared_address(&memory().queries_empty), CONSUMER_WARPS);
    init_barrier(shared_address(&memory().next_tile_known), CLUSTER);
    show_copies_to_wgmma();
  }
  if (CLUSTER > 1) sync_cluster();
  else __syncthreads();
  wait_for_inputs();

  int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) Producer{a}.run();
    if (CLUSTER > 1) sync_cluster();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{a, warp / 4 - 1, warp % 4 * 16}.run();
    if (CLUSTER > 1) sync_cluster();  // none may leave while another may still signal it
  }
}
