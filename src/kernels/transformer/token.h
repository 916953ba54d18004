// What a transformer does to one token's vector between its matrix products.

#pragma once

#include <cstdint>
#include <span>

#include "shoal/array.h"

namespace shoal::kernels {

enum class Activation : std::uint8_t { silu, gelu_tanh, relu };

// Between float32, bfloat16 and float16.
void convert(Input from, Output to);

// sum = sum * keep + values * factor
void blend(std::span<float> sum, float keep, const float* values, float factor);

// A layer norm if there is a bias, and otherwise an RMS norm. `out` may be `values`.
void normalize(const float* values, std::span<const float> weight, const float* bias, float epsilon,
               float* out);

// Turns the pairs (head[i], head[i + n]) by n angles.
void rotate(float* head, std::span<const float> cosines, const float* sines);

// Applies the function in place, and then multiplies by `gates` unless that is null.
void activate(Activation function, std::span<float> values, const float* gates);

// scores = exp(scale * scores - largest), where `largest` makes the greatest 1. If all scores are
// minus infinity they become zeros.
struct Softmax {
  float largest;
  float total;
};
Softmax exponentiate(std::span<float> scores, float scale);

}  // namespace shoal::kernels
