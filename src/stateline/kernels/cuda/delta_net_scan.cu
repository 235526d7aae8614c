// The chunked gated delta rule for Hopper, with the convolution before it and the gated norm after.
// scan_common.cuh describes a block, and kernels/triton/delta_net_prefill.py has the same method as
// separate kernels.
#include "delta_net_conv.cuh"
#include "delta_net_solve.cuh"
#include "scan_state.cuh"

struct Arguments : ScanArguments {
  TensorMap gate_map;
  Convolution conv;  // it has no taps if the inner chunks, too, are already convolved
  const Half *gate, *norm;
  float eps;
};

constexpr int STAGES = 3, SOLVED_STAGES = 2;

struct Shared {
  Chunk queries[STAGES], keys[STAGES], values[STAGES], gates[2];
  Solved solved[SOLVED_STAGES];
  Square system;
  Factors factors[STAGES];
  MBarrier has_keys[STAGES], has_values[STAGES], has_gates[2];
  MBarrier keys_convolved[STAGES], is_solved[SOLVED_STAGES], is_scanned[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && ROWS == D);

DEVICE void solve(Shared& s, const Work& work) {
  int own = warp_index() % 4;  // each warp has 16 of the rows
  clear(s.solved);
  for (unsigned chunk = 0; chunk < work.chunks(); chunk++) {
    Chunk &queries = stage_of(s.queries, chunk), &keys = stage_of(s.keys, chunk);
    Factors& factors = stage_of(s.factors, chunk);
    Solved& solved = stage_of(s.solved, chunk);
    TokenSums overlaps, products;
    wait_for_chunk(s.keys_convolved, chunk);
    begin_wgmmas();
    start_products(overlaps, keys, keys), start_products(products, queries, keys);
    commit_wgmmas();
    store_inverse_lengths(keys, 1, factors.key_scale);
    store_inverse_lengths(queries, rsqrtf(D), factors.query_scale);
    wait_for_wgmmas<0>();
    pin_all(overlaps), pin_all(products);
    wait_at(PREPARER, 128);

    if (unsigned token = thread_in_group(); token < CHUNK) {
      float decay = fast_exp2(factors.log_decay[token]);
      factors.of_recall[token] = factors.key_scale[token] * decay;
      factors.of_reading[token] = factors.query_scale[token] * decay;
    }
    if (chunk >= SOLVED_STAGES) wait_for_chunk(s.is_scanned, chunk - SOLVED_STAGES);
    store_pairs(overlaps, products, factors, own, s.system, solved.scores);
    __syncwarp();
    Block diagonal = invert_diagonal(s.system, own);
    wait_at(PREPARER, 128);
    store_solver(s.system, diagonal, factors, own, solved.solver);
    show_copies_to_wgmma();
    arrive(stage_of(s.is_solved, chunk));
  }
}

// The tokens from `fold_to` on go into the ring. They are all in the last chunk.
DEVICE void store_updates(const Arguments& a, const Work& work, const TokenPairs& updates) {
  auto ring = find_tile<Half>(a, work, a.ring_values, work.head);
  int first = work.first_of(work.chunks() - 1);
  UNROLL for (int index = 0; index < CHUNK / 2; index++) {
    int token = first + column_of(index), position = work.start + token;
    if (work.has(token) && position >= work.fold_to)
      ring[position % RING * D + channel_of(index)] = updates[index / 2] >> 16 * (index % 2);
  }
}

// Each of the scan's warpgroups does its own half, since the mover has enough to do.
DEVICE void convolve_values(const Arguments& a, Shared& s, const Work& work, unsigned chunk,
                            int group) {
  wait_for_chunk(s.has_values, chunk);
  if (!a.conv.taps || !work.is_inner(chunk)) return;
  int channel = (QUERY_HEADS + KEY_HEADS) * D + work.channel_among(VALUE_HEADS) + group * 64;
  convolve<16>(a.conv, work.token(work.first_of(chunk)), stage_of(s.values, chunk)[group],
               warp_index() % 4 * 16, channel);
  wait_at(MOVER + 1 + group, 128);  // a named barrier that no other warpgroup uses
}

DEVICE void scan(const Arguments& a, Shared& s, const Work& work, int group) {
  State state;
  load_state(a, work, state, [](float log_decay) { return Entry{__expf(log_decay), 1}; });
  TokenPairs updates;
  unsigned chunk = 0;
  do {
    const Factors& factors = stage_of(s.factors, chunk);
    Solved& solved = stage_of(s.solved, chunk);
    Square& values = stage_of(s.values, chunk)[group];
    convolve_values(a, s, work, chunk, group);

    // How far the state's recall for each key is from its value.
    unsigned rounded[D / 4];
    round_to_pairs(state, rounded);
    wait_for_chunk(s.is_solved, chunk);  // which follows its keys' arrival
    TokenSums recall;
    pin_all(rounded), begin_wgmmas();
    start_reading(recall, rounded, stage_of(s.keys, chunk));
    wait_for_wgmmas<0>(), pin_all(recall);
    TokenPairs errors;
    load_values(errors, values);
    UNROLL for (int pair = 0; pair < CHUNK / 4; pair++) {
      float2 scale = by_column(factors.of_recall, 2 * pair);
      errors[pair] = to_pair(low_of(errors[pair]) - recall[2 * pair] * scale.x,
                             high_of(errors[pair]) - recall[2 * pair + 1] * scale.y);
    }

    // Registers are too few to run these two products at once, or to start the first before the
    // errors are found. ptxas would do that, but not across a loop, so a past wait is repeated.
    TokenSums out, exact;
    pin_all(errors), wait_for_chunk(s.is_solved, chunk), begin_wgmmas();
    start_reading(out, rounded, stage_of(s.queries, chunk));
    wait_for_wgmmas<0>(), pin_all(out), pin_all(rounded);
    begin_wgmmas();
    start_mixing(exact, errors, solved.solver, false);
    UNROLL for (int index = 0; index < CHUNK / 2; index += 2) {
      float2 scale = by_column(factors.of_reading, index);
      out[index] *= scale.x, out[index + 1] *= scale.y;
    }
    UNROLL for (int index = 0; index < D / 2; index++) state[index] *= factors.kept[0];
    wait_for_wgmmas<0>(), pin_all(exact), pin_all(errors);

    // The updates join the outputs and the state.
    TokenPairs weighted;
    round_to_pairs(exact, updates);
    UNROLL for (int pair = 0; pair < CHUNK / 4; pair++) {
      float2 weight = by_column(factors.weight, 2 * pair);
      weighted[pair] = to_pair(exact[2 * pair] * weight.x, exact[2 * pair + 1] * weight.y);
    }
    pin_all(out), pin_all(state), pin_all(updates), pin_all(weighted), begin_wgmmas();
    start_mixing(out, updates, solved.scores, true);
    start_writing(state, weighted, stage_of(s.keys, chunk));
    wait_for_wgmmas<1>(), pin_all(out);
    store_outputs(out, values);
    wait_for_wgmmas<0>(), pin_all(state), pin_all(updates), pin_all(weighted);
    arrive(stage_of(s.is_scanned, chunk));
  } while (++chunk < work.chunks());
  store_state(a, work, state);
  store_updates(a, work, updates);
}

// The RMSNorm of a token's head, of which 16 lanes have 8 channels each, times SiLU of its gate.
DEVICE uint4 gated_norm(uint4 outputs, const uint4& gates, const uint4& norm, float eps) {
  float squares = 0, gated[8];
  UNROLL for (int index = 0; index < 8; index++) {
    auto element = [&](const uint4& of) {
      return index % 2 ? high_of((&of.x)[index / 2]) : low_of((&of.x)[index / 2]);
    };
    float y = element(outputs), gate = element(gates);
    squares += y * y;
    gated[index] = y * element(norm) * silu_of_twice(gate / 2);
  }
  UNROLL for (int bit = 1; bit < 16; bit *= 2) squares += __shfl_xor_sync(~0u, squares, bit);
  float shrink = rsqrtf(squares / D + eps);
  UNROLL for (int pair = 0; pair < 4; pair++)
    (&outputs.x)[pair] = to_pair(gated[2 * pair] * shrink, gated[2 * pair + 1] * shrink);
  return outputs;
}

DEVICE void load_gates(const Arguments& a, Shared& s, const Mover& mover, unsigned chunk) {
  if (chunk >= mover.work.chunks()) return;
  MBarrier& barrier = stage_of(s.has_gates, chunk);
  mover.load<GATE_STRIDE>(stage_of(s.gates, chunk), a.gate, a.gate_map, mover.work.head * D, chunk,
                          barrier);
  arrive_after_copies(barrier);
}

// Two warps convolve the keys, and two the queries.
DEVICE void convolve_keys(const Arguments& a, Shared& s, const Work& work, unsigned chunk) {
  if (chunk >= work.chunks()) return;
  wait_for_chunk(s.has_keys, chunk);
  if (a.conv.taps && work.is_inner(chunk)) {
    unsigned is_key = warp_index() / 2 % 2, half = warp_index() % 2;
    int channel = is_key ? QUERY_HEADS * D + work.channel_among(KEY_HEADS)
                         : work.channel_among(QUERY_HEADS);
    Square& square = stage_of(is_key ? s.keys : s.queries, chunk)[half];
    convolve<CHUNK>(a.conv, work.token(work.first_of(chunk)), square, 0, channel + half * 64);
  }
  show_copies_to_wgmma();
  arrive(stage_of(s.keys_convolved, chunk));
}

DEVICE void store_normed(const Arguments& a, Shared& s, const Mover& mover, unsigned chunk) {
  uint4 norm = ((const uint4*)a.norm)[mover.work.head * D / 8 + unhoisted(mover.piece)];
  wait_for_chunk(s.has_gates, chunk);
  _Pragma("unroll 4") for (int turn = 0; turn < Mover::TURNS; turn++) {
    uint4 outputs = mover.own(stage_of(s.values, chunk), turn);
    uint4 gates = mover.own(stage_of(s.gates, chunk), turn);
    mover.store(gated_norm(outputs, gates, norm, a.eps), chunk, turn);
  }
  wait_at(MOVER, 128);  // until all have read what TMA will overwrite
}

// Each load has other work between its start and its use. The first rounds only fill the stages,
// and a chunk before the first counts as one after the last.
DEVICE void move(const Arguments& a, Shared& s, const Work& work) {
  Mover mover{a, work};
  _Pragma("unroll 1") for (int chunk = -STAGES; chunk < work.chunks(); chunk++) {
    if (chunk >= 0) wait_for_chunk(s.is_scanned, chunk);
    mover.load_keys(s, chunk + STAGES);
    if (chunk >= 0) store_normed(a, s, mover, chunk);
    mover.load_values(s, chunk + STAGES), load_gates(a, s, mover, chunk + 2);
    convolve_keys(a, s, work, chunk + STAGES);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
delta_net_scan(const __grid_constant__ Arguments a) {
  Shared& s = *(Shared*)shared;
  let_next_start();
  if (threadIdx.x == 0) {
    init_barriers(s.has_keys, 128), init_barriers(s.has_values, 128);
    init_barriers(s.has_gates, 128), init_barriers(s.keys_convolved, 128);
    init_barriers(s.is_solved, 128), init_barriers(s.is_scanned, 256);
    show_copies_to_wgmma();  // the same fence shows the barriers to TMA
  }
  __syncthreads();
  Work work = {a.spans[blockIdx.y]};
  wait_for_inputs();
  if (work.size == 0) return;
  int group = warp_index() / 4;
  if (group == MOVER) shrink_registers<64>(), move(a, s, work);
  else if (group == PREPARER) shrink_registers<96>(), solve(s, work);
  else grow_registers<176>(), scan(a, s, work, group);
}
