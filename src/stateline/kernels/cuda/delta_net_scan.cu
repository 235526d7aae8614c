// The chunked gated delta rule and the gated norm after it, for Hopper. scan_common.cuh describes
// a block, and kernels/triton/delta_net_prefill.py has the same method as separate kernels.
#include "delta_net_solve.cuh"
#include "scan_state.cuh"

struct Arguments : ScanArguments {
  const Half *gate, *norm;
  float eps;
};

constexpr int STAGES = 3, SOLVED_STAGES = 2;

struct Shared {
  Chunk queries[STAGES], keys[STAGES], values[STAGES], gates[2];
  Solved solved[SOLVED_STAGES];
  Square system;
  Factors factors[STAGES];
  MBarrier has_keys[STAGES], has_values[STAGES], is_solved[SOLVED_STAGES], is_scanned[STAGES];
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
    wait_for_chunk(s.has_keys, chunk);
    show_copies_to_wgmma();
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

DEVICE void scan(const Arguments& a, Shared& s, const Work& work, int group) {
  State state;
  load_state(a, work, state, [](float log_decay) { return Entry{__expf(log_decay), 1}; });
  TokenPairs updates;
  unsigned chunk = 0;
  do {
    const Factors& factors = stage_of(s.factors, chunk);
    Solved& solved = stage_of(s.solved, chunk);
    Square& values = stage_of(s.values, chunk)[group];

    // How far the state's recall for each key is from its value.
    unsigned rounded[D / 4];
    round_to_pairs(state, rounded);
    wait_for_chunk(s.has_values, chunk);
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

    // Registers are too few to run these two products at once.
    TokenSums out, exact;
    pin_all(errors), begin_wgmmas();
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
    gated[index] = y * element(norm) * (gate * fast_reciprocal(1 + fast_exp2(gate * -LOG2_E)));
  }
  UNROLL for (int bit = 1; bit < 16; bit *= 2) squares += __shfl_xor_sync(~0u, squares, bit);
  float shrink = rsqrtf(squares / D + eps);
  UNROLL for (int pair = 0; pair < 4; pair++)
    (&outputs.x)[pair] = to_pair(gated[2 * pair] * shrink, gated[2 * pair + 1] * shrink);
  return outputs;
}

DEVICE void move(const Arguments& a, Shared& s, const Work& work) {
  Mover mover{a, work};
  auto load_gates = [&](unsigned chunk) {
    if (chunk < work.chunks())
      mover.load<GATE_STRIDE>(stage_of(s.gates, chunk), a.gate + work.head * D, chunk);
    commit_copies();
  };
  _Pragma("unroll 1") for (int chunk = 0; chunk < STAGES; chunk++) {
    mover.load_keys(s, chunk), mover.load_values(s, chunk);
    if (chunk) load_gates(chunk - 1);
  }
  uint4 norm = ((const uint4*)a.norm)[work.head * D / 8 + mover.piece];
  _Pragma("unroll 1") for (unsigned chunk = 0; chunk < work.chunks(); chunk++) {
    wait_for_chunk(s.is_scanned, chunk);
    mover.load_keys(s, chunk + STAGES);
    wait_for_copies<1>();  // all but the next chunk's gates
    _Pragma("unroll 2") for (int turn = 0; turn < Mover::TURNS; turn++) {
      uint4 outputs = mover.own(stage_of(s.values, chunk), turn);
      uint4 gates = mover.own(stage_of(s.gates, chunk), turn);
      mover.store(gated_norm(outputs, gates, norm, a.eps), chunk, turn);
    }
    mover.load_values(s, chunk + STAGES), load_gates(chunk + 2);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
delta_net_scan(const __grid_constant__ Arguments a) {
  Shared& s = *(Shared*)shared;
  let_next_start();
  if (threadIdx.x == 0) {
    init_barriers(s.has_keys, 128), init_barriers(s.has_values, 128);
    init_barriers(s.is_solved, 128), init_barriers(s.is_scanned, 256);
  }
  __syncthreads();
  Work work = {a.spans[blockIdx.y]};
  wait_for_inputs();
  if (work.size == 0) return;
  int group = warp_index() / 4;
  if (group == MOVER) shrink_registers<56>(), move(a, s, work);
  else if (group == PREPARER) shrink_registers<104>(), solve(s, work);
  else grow_registers<176>(), scan(a, s, work, group);
}
