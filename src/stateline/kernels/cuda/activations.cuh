// The activations, by their names in kernels/interface/basic.py.
#pragma once
#include "ptx.cuh"

DEVICE float identity(float x) { return x; }
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float gelu(float x) { return x * (0.5f + 0.5f * erff(x * 0.70710678f)); }
DEVICE float relu2(float x) { return x * fmaxf(x, 0); }
DEVICE float gelu_tanh(float x) { return x * sigmoid((x + x * x * x * 0.044715f) * 1.59576912f); }
