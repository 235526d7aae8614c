// The GEMV, norms and activations. U is the dtype of the GEMV's result, or of the residual.

#include "common.h"

constexpr Index PARALLEL_ELEMENTS = 1 << 15;  // fewer don't repay the waking of other threads

struct Gemv {
  Index threads, tokens, rows, width;
  Rows<const T> x, weight;
  const T* bias;
  U* y;
};

// Each row of the weight is read from memory once, for all the tokens.
extern "C" void gemv(const Gemv& a) {
  float x[a.tokens * a.width];
  for (Index token = 0; token < a.tokens; token++)
    load_row(x + token * a.width, a.x[token], a.width);
#pragma omp parallel for num_threads(a.threads) if (a.rows * a.width > PARALLEL_ELEMENTS)
  for (Index row = 0; row < a.rows; row++) {
    float bias = a.bias ? load(a.bias[row]) : 0;
    for (Index token = 0; token < a.tokens; token++) {
      float sum = dot<2048>(a.weight[row], x + token * a.width, a.width);
      store(a.y[token * a.rows + row], sum + bias);
    }
  }
}

struct AddNorm {
  Index threads, tokens, width;
  Rows<const T> x;
  double x_scale;
  Rows<U> residual;
  const T *weight, *bias;
  double eps, offset;
  Index centred;
  T* y;
};

extern "C" void add_norm(const AddNorm& a) {
  const Index width = a.width;
  const float x_scale = a.x_scale, offset = a.offset;
#pragma omp parallel for num_threads(a.threads) if (a.tokens * width > PARALLEL_ELEMENTS)
  for (Index token = 0; token < a.tokens; token++) {
    float total[width], mean = 0;
    for (Index i = 0; i < width; i++) total[i] = load(a.x[token][i]) * x_scale;
    if (a.residual.first) {
      U* residual = a.residual[token];
      for (Index i = 0; i < width; i++) store(residual[i], load(residual[i]) + total[i]);
      load_row(total, residual, width);  // as it was rounded
    }
    for (Index i = 0; a.centred && i < width; i++) mean += total[i];
    for (Index i = 0; i < width; i++) total[i] -= mean / width;
    float scale = inverse_rms(total, width, a.eps);
    for (Index i = 0; i < width; i++) total[i] *= scale * (load(a.weight[i]) + offset);
    for (Index i = 0; a.bias && i < width; i++) total[i] += load(a.bias[i]);
    store_row(a.y + token * width, total, width);
  }
}

struct GatedNorm {
  Index threads, tokens, groups, width;  // of a group
  Rows<const T> x, gate;
  const T* weight;
  double eps;
  Index norm_before_gate;
  T* y;
};

extern "C" void gated_rms_norm(const GatedNorm& a) {
  const Index width = a.width, parts = a.tokens * a.groups;
#pragma omp parallel for num_threads(a.threads) if (parts * width > PARALLEL_ELEMENTS)
  for (Index part = 0; part < parts; part++) {
    Index token = part / a.groups, first = part % a.groups * width;
    const T *x = a.x[token] + first, *gate = a.gate[token] + first, *weight = a.weight + first;
    float plain[width], gated[width];
    load_row(plain, x, width);
    for (Index i = 0; i < width; i++) gated[i] = plain[i] * silu(load(gate[i]));
    float scale = inverse_rms(a.norm_before_gate ? plain : gated, width, a.eps);
    for (Index i = 0; i < width; i++) gated[i] *= scale * load(weight[i]);
    store_row(a.y + part * width, gated, width);
  }
}

struct Swiglu {
  Index threads, tokens, width;
  Rows<const T> gate, up;
  T* y;
};

extern "C" void swiglu(const Swiglu& a) {
  const Index width = a.width;
#pragma omp parallel for num_threads(a.threads) if (a.tokens * width > PARALLEL_ELEMENTS)
  for (Index token = 0; token < a.tokens; token++) {
    const T *gate = a.gate[token], *up = a.up[token];
    T* y = a.y + token * width;
    for (Index i = 0; i < width; i++) store(y[i], silu(load(gate[i])) * load(up[i]));
  }
}
