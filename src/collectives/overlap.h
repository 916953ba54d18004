#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shoal/array.h"

namespace shoal {

// Ordered from harmless to worst.
enum class Overlap {
  none,
  // Arrays that overlap start at the same address. Chunk k of every input is staged before chunk k
  // of any output is written, so staging is safe, but peers must not read the inputs directly.
  aligned,
  shifted,
};

inline Overlap overlap_of(Input input, Input output) {
  if (input.count == 0 || output.count == 0 || input.data + input.bytes() <= output.data ||
      output.data + output.bytes() <= input.data) {
    return Overlap::none;
  }
  return input.data == output.data ? Overlap::aligned : Overlap::shifted;
}

// How a rank's inputs lie against its outputs. Its own piece may be in place at no cost.
Overlap overlap_of(std::span<const Input> sends, std::span<const Output> receives, int rank);

// Copies of inputs, for calls that would overwrite them before they are read.
class InputCopies {
 public:
  std::span<const Input> make(std::span<const Input> inputs);

 private:
  std::vector<std::vector<std::byte>> storage_;
  std::vector<Input> copies_;
};

}  // namespace shoal
