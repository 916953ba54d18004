#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "inference/cache.h"
#include "inference/executor.h"
#include "inference/model.h"

namespace shoal::inference {

// New tokens for each sequence of a batch. Arrays are by sequence and then by token.
struct Step {
  std::size_t sequences = 1;
  std::span<const std::int64_t> ids;
  // Empty to count on from the cache's length.
  std::span<const std::int64_t> positions;
  // For the cached tokens and the new ones, with zeros for padding. Empty if there is none.
  std::span<const std::uint8_t> mask;
  // Of the rotary embedding, whose scaled variants may change them from step to step.
  std::span<const float> frequencies;
  float rotary_scale = 1;
  // How many of each sequence's last tokens get logits.
  std::size_t kept = 1;
};

// Runs a whole model. All ranks must make the same steps, and all get the same logits.
class Decoder {
 public:
  Decoder(std::shared_ptr<Executor> executor, Model model);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder();

  [[nodiscard]] Cache::Shape cache_shape() const;
  [[nodiscard]] std::size_t vocabulary() const { return model_.head.outputs(); }

  // Adds the tokens to the cache, unless it throws.
  void run(const Step& step, Cache& cache, float* logits);

 private:
  class Pass;
  struct Memory;

  void check(const Step& step, const Cache& cache) const;

  std::shared_ptr<Executor> executor_;
  Model model_;
  std::unique_ptr<Memory> memory_;
};

}  // namespace shoal::inference
