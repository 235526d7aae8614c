// The chunked Mamba-2 scan for Hopper. scan_common.cuh describes a block, which here has two heads
// of one group. kernels/triton/mamba2_prefill.py has the same method.
#include "scan_state.cuh"

struct Arguments : ScanArguments {
  const float *a_log, *skip;
};

// One number for each of a chunk's tokens, from `prepare_decays`.
struct alignas(16) Factors {
  float log_decay[CHUNK];  // from the chunk's start, in base 2
  float dt[CHUNK];
  float weight[CHUNK];  // in the state that the chunk leaves
  float kept[CHUNK];    // of the state before, repeated
};

constexpr int KEY_STAGES = 4, VALUE_STAGES = 3, SCORE_STAGES = 2;

struct Shared {
  Chunk queries[KEY_STAGES], keys[KEY_STAGES], values[VALUE_STAGES];
  Square scores[SCORE_STAGES][2];  // each head's, which turn values into outputs
  Factors factors[KEY_STAGES][2];
  float decays[SCORE_STAGES][2][CHUNK];
  MBarrier has_keys[KEY_STAGES], has_values[VALUE_STAGES];
  MBarrier is_scored[SCORE_STAGES], is_scanned[KEY_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && 2 * ROWS == D);

// Weigh each pair of tokens by the decay between them, for both heads. Warp `own` has 16 rows of
// the triangles, and gets code with no branch, whose latencies can then overlap.
template <int OWN = 0>
DEVICE void store_scores(int own, const TokenSums& products, const Factors* heads, Square* scores) {
  if constexpr (OWN < 3)
    if (own > OWN) return store_scores<OWN + 1>(own, products, heads, scores);
  Block blocks[2][OWN + 1];
  UNROLL for (int head = 0; head < 2; head++)
    UNROLL for (int pair = 0, index = 0; pair < 4 * (OWN + 1); pair++, index += 2) {
      const Factors& factors = heads[head];
      float log_decay = factors.log_decay[OWN * 16 + lane() / 4 + pair % 2 * 8];
      float2 earlier = by_column(factors.log_decay, index), dt = by_column(factors.dt, index);
      float low = products[index] * fast_exp2(log_decay - earlier.x) * dt.x;
      float high = products[index + 1] * fast_exp2(log_decay - earlier.y) * dt.y;
      blocks[head][pair / 4].pairs[pair % 4] = to_pair(low, high);
    }
  UNROLL for (int head = 0; head < 2; head++) {
    blocks[head][OWN].keep_lower(0);
    UNROLL for (int column = 0; column <= OWN; column++)
      store_matrices(block_at(scores[head], OWN, column), blocks[head][column].pairs);
  }
}

DEVICE void score(Shared& s, const Work& work) {
  int own = warp_index() % 4;
  clear(s.scores);
  wait_at(PREPARER, 128);
  for (unsigned chunk = 0; chunk < work.chunks(); chunk++) {
    TokenSums products;
    wait_for_chunk(s.has_keys, chunk);
    show_copies_to_wgmma();
    begin_wgmmas();
    start_products(products, stage_of(s.queries, chunk), stage_of(s.keys, chunk));
    commit_wgmmas();
    if (chunk >= SCORE_STAGES) wait_for_chunk(s.is_scanned, chunk - SCORE_STAGES);
    auto& factors = stage_of(s.factors, chunk);
    unsigned head = thread_in_group() / CHUNK, token = threadIdx.x % CHUNK;
    stage_of(s.decays, chunk)[head][token] = fast_exp2(factors[head].log_decay[token]);
    wait_for_wgmmas<0>(), pin_all(products);
    store_scores(own, products, factors, stage_of(s.scores, chunk));
    show_copies_to_wgmma();
    arrive(stage_of(s.is_scored, chunk));
  }
}

DEVICE void scan(const Arguments& a, Shared& s, const Work& work, int group) {
  float rate = -__expf(a.a_log[work.head + group]), skip = a.skip[work.head + group];
  State state;
  load_state(a, work, state, [=](float dt) { return Entry{__expf(rate * dt), dt}; });
  for (unsigned chunk = 0; chunk < work.chunks(); chunk++) {
    const Factors& factors = stage_of(s.factors, chunk)[group];
    Square& values = stage_of(s.values, chunk)[group];

    // The queries read the state as it was, while the chunk is added to it.
    unsigned rounded[D / 4];
    round_to_pairs(state, rounded);
    wait_for_chunk(s.has_values, chunk);
    wait_for_chunk(s.is_scored, chunk);  // which follows its keys' arrival
    TokenSums out;
    pin_all(rounded), begin_wgmmas();
    start_reading(out, rounded, stage_of(s.queries, chunk));
    TokenPairs weighted;
    load_values(weighted, values);
    UNROLL for (int pair = 0; pair < CHUNK / 4; pair++) {
      float2 weight = by_column(factors.weight, 2 * pair);
      unsigned x = weighted[pair];
      weighted[pair] = to_pair(low_of(x) * weight.x, high_of(x) * weight.y);
    }
    wait_for_wgmmas<0>(), pin_all(out), pin_all(rounded);
    UNROLL for (int index = 0; index < D / 2; index++) state[index] *= factors.kept[0];
    pin_all(state), pin_all(weighted), begin_wgmmas();
    start_writing(state, weighted, stage_of(s.keys, chunk));

    // Each token also reads those of its own chunk.
    TokenPairs x;
    load_values(x, values);
    UNROLL for (int index = 0; index < CHUNK / 2; index += 2) {
      float2 decay = by_column(stage_of(s.decays, chunk)[group], index);
      out[index] = out[index] * decay.x + low_of(x[index / 2]) * skip;
      out[index + 1] = out[index + 1] * decay.y + high_of(x[index / 2]) * skip;
    }
    pin_all(out), pin_all(x), begin_wgmmas();
    start_mixing(out, x, stage_of(s.scores, chunk)[group], true);
    wait_for_wgmmas<0>(), pin_all(out), pin_all(state), pin_all(x), pin_all(weighted);
    store_outputs(out, values);
    arrive(stage_of(s.is_scanned, chunk));
  }
  store_state(a, work, state);
}

DEVICE void move(const Arguments& a, Shared& s, const Work& work) {
  Mover mover{a, work};
  _Pragma("unroll 1") for (int chunk = 0; chunk < KEY_STAGES; chunk++) {
    mover.load_keys(s, chunk);
    if (chunk < VALUE_STAGES) mover.load_values(s, chunk);
  }
  _Pragma("unroll 1") for (unsigned chunk = 0; chunk < work.chunks(); chunk++) {
    wait_for_chunk(s.is_scanned, chunk);
    mover.load_keys(s, chunk + KEY_STAGES);
    uint4 outputs[Mover::TURNS];
    UNROLL for (int turn = 0; turn < Mover::TURNS; turn++)
      outputs[turn] = mover.own(stage_of(s.values, chunk), turn);
    wait_at(MOVER, 128);  // until all have read what TMA will overwrite
    mover.load_values(s, chunk + VALUE_STAGES);
    UNROLL for (int turn = 0; turn < Mover::TURNS; turn++) mover.store(outputs[turn], chunk, turn);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
mamba2_scan(const __grid_constant__ Arguments a) {
  Shared& s = *(Shared*)shared;
  let_next_start();
  if (threadIdx.x == 0) {
    init_barriers(s.has_keys, 128), init_barriers(s.has_values, 128);
    init_barriers(s.is_scored, 128), init_barriers(s.is_scanned, 256);
    show_copies_to_wgmma();  // the same fence shows the barriers to TMA
  }
  __syncthreads();
  Work work = {a.spans[blockIdx.y]};
  wait_for_inputs();
  if (work.size == 0) return;
  int group = warp_index() / 4;
  if (group == MOVER) shrink_registers<56>(), move(a, s, work);
  else if (group == PREPARER) shrink_registers<104>(), score(s, work);
  else grow_registers<176>(), scan(a, s, work, group);
}
