// The steps by which a warpgroup of delta_net_scan.cu solves a chunk's triangular system.
// Warp `own` has 16 of its rows. The system and its inverse are in float16, which has 3 bits more
// than bfloat16, since no entry exceeds 2.
#pragma once
#include "scan_common.cuh"

// One number for each of a chunk's tokens. The first four are from `prepare_gates`.
struct alignas(16) Factors {
  float log_decay[CHUNK];                      // from the chunk's start, in base 2
  float share[CHUNK];                          // how much of its error a token corrects
  float weight[CHUNK];                         // of its update in the state that the chunk leaves
  float kept[CHUNK];                           // of the state before, repeated
  float key_scale[CHUNK], query_scale[CHUNK];  // the inverses of their lengths
  float of_recall[CHUNK], of_reading[CHUNK];   // multiply the state times a key, and a query
};

struct Solved {
  Square solver;  // turns the errors of the state's recall into updates
  Square scores;  // and those into outputs
};

// A warp's 16 rows times themselves have their squared lengths on the diagonal.
DEVICE void store_inverse_lengths(Chunk& tokens, float scale, float* scales) {
  float sums[2][4] = {};
  UNROLL for (int step = 0; step < D / 16; step++) {
    unsigned rows[4];
    load_matrices(rows, block_at(tokens[step / 4], warp_in_group(), step % 4));
    UNROLL for (int half = 0; half < 2; half++) {
      unsigned columns[2] = {rows[half], rows[half + 2]};
      mma(sums[half], rows, columns);
    }
  }
  UNROLL for (int half = 0; half < 2; half++) {
    float squares = row_of(0) % 2 ? sums[half][2 * half + 1] : sums[half][2 * half];
    if (row_of(0) / 2 == lane() % 4)
      scales[warp_in_group() * 16 + row_of(2 * half)] = rsqrtf(squares + L2_EPS) * scale;
  }
}

struct BlockSums {
  float sums[8] = {};

  DEVICE void add_times_transposed(const Block& left, const Block& right) {
    UNROLL for (int half = 0; half < 2; half++) {
      unsigned columns[2] = {right.pairs[half], right.pairs[half + 2]};
      float16_mma(sums + 4 * half, left.pairs, columns);
    }
  }

  DEVICE Block rounded() const {
    Block block;
    UNROLL for (int pair = 0; pair < 4; pair++)
      block.pairs[pair] = to_float16_pair(sums[2 * pair], sums[2 * pair + 1]);
    return block;
  }
};

DEVICE Block times_transposed(const Block& left, const Block& right) {
  BlockSums product;
  product.add_times_transposed(left, right);
  return product.rounded();
}

DEVICE Block load_block(Square& square, int row, int column) {
  Block block;
  load_matrices(block.pairs, block_at(square, row, column));
  return block;
}

// Weigh each pair of tokens by the decay between them. The system is the identity less `system`,
// which is zero from its diagonal on.
DEVICE void store_pairs(const float* overlaps, const float* products, const Factors& factors,
                        int own, Square& system, Square& scores) {
  float log_decays[2], query_scales[2], strengths[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int row = own * 16 + row_of(2 * half);
    log_decays[half] = factors.log_decay[row], query_scales[half] = factors.query_scale[row];
    strengths[half] = -factors.share[row] * factors.key_scale[row];
  }
  UNROLL for (int column = 0; column < 4; column++) {
    if (column > own) break;
    Block of_scores, of_system;
    UNROLL for (int pair = 0, index = 8 * column; pair < 4; pair++, index += 2) {
      float2 earlier = by_column(factors.log_decay, index);
      float2 key_scale = by_column(factors.key_scale, index);
      float low = fast_exp2(log_decays[pair % 2] - earlier.x), scale = query_scales[pair % 2];
      float high = fast_exp2(log_decays[pair % 2] - earlier.y), strength = strengths[pair % 2];
      of_scores.pairs[pair] =
          to_pair(products[index] * scale * low, products[index + 1] * scale * high);
      of_system.pairs[pair] = to_float16_pair(overlaps[index] * strength * key_scale.x * low,
                                              overlaps[index + 1] * strength * key_scale.y * high);
    }
    if (column == own) of_scores.keep_lower(0), of_system.keep_lower(1);
    store_matrices(block_at(scores, own, column), of_scores.pairs);
    store_matrices(block_at(system, own, column), of_system.pairs);
  }
}

// Replace the warp's diagonal block with its inverse, and return that, transposed. Blocks double in
// size, as in `_invert_unit_lower` of kernels/triton/delta_net_prefill.py.
DEVICE Block invert_diagonal(Square& system, int own) {
  constexpr unsigned ONE = 0x3C00;
  Block lower = load_block(system, own, own), upper, inverse, transposed;
  load_transposed(upper.pairs, transposed_block_at(system, own, own));
  auto apart = [](int pair) { return row_of(2 * pair) ^ column_of(2 * pair); };
  UNROLL for (int pair = 0; pair < 4; pair++) {
    unsigned identity = ONE << 16 * (row_of(0) % 2);
    inverse.pairs[pair] = apart(pair) < 2 ? lower.pairs[pair] | identity : 0;
    transposed.pairs[pair] = apart(pair) < 2 ? upper.pairs[pair] | identity : 0;
  }
  UNROLL for (int level = 1; level < 4; level++) {
    Block left = times_transposed(inverse, upper);
    Block below = times_transposed(left, transposed), above = times_transposed(transposed, left);
    UNROLL for (int pair = 0; pair < 4; pair++)
      if (apart(pair) >> level == 1)
        inverse.pairs[pair] = below.pairs[pair], transposed.pairs[pair] = above.pairs[pair];
  }
  store_transposed(transposed_block_at(system, own, own), transposed.pairs);
  return transposed;
}

// Find the warp's column of the inverse's blocks by forward substitution, and scale it. The blocks
// are held transposed, which makes each the first operand of what follows.
DEVICE void store_solver(Square& system, const Block& diagonal, const Factors& factors, int own,
                         Square& solver) {
  float shares[2] = {factors.share[own * 16 + row_of(0)], factors.share[own * 16 + row_of(2)]};
  Block column[4];
  UNROLL for (int row = 0; row < 4; row++) {
    if (row < own) continue;
    column[row] = diagonal;
    if (row > own) {
      BlockSums known;
      UNROLL for (int earlier = 0; earlier < row; earlier++)
        if (earlier >= own)
          known.add_times_transposed(column[earlier], load_block(system, row, earlier));
      column[row] = times_transposed(known.rounded(), load_block(system, row, row));
    }
    unsigned scaled[4];
    UNROLL for (int pair = 0; pair < 4; pair++) {
      float2 key_scale = by_column(factors.key_scale, row * 8 + 2 * pair);
      unsigned both = column[row].pairs[pair];
      float low = Float16{Half(both)}, high = Float16{Half(both >> 16)}, share = shares[pair % 2];
      scaled[pair] = to_pair(low * key_scale.x * share, high * key_scale.y * share);
    }
    store_transposed(transposed_block_at(solver, row, own), scaled);
  }
}
