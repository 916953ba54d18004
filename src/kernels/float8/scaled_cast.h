// The passes over a matrix that quantize.h is made of.

#pragma once

#include "kernels/float8/float8.h"
#include "shoal/array.h"

namespace shoal::kernels {

// A row-major matrix, cut into blocks that each have one scale. The last block of a row or column
// may be smaller. Scales are in row-major order too.
struct Grid {
  std::size_t rows;
  std::size_t columns;
  std::size_t block_rows;
  std::size_t block_columns;
};

// The elements of a grid's matrix from `first` up to `last`.
struct GridPart {
  Grid grid;
  std::size_t first;
  std::size_t last;
};

// Raises each block's amax to its largest magnitude. NaN counts as the largest of all.
void raise_amaxes(const GridPart& part, Input values, float* amaxes);

// Of the two arrays, an 8-bit one holds the codes of values times their scales. If neither is,
// `to` is float32, and gets what encoding and then decoding would give.
void scaled_cast(const GridPart& part, float8::Format format, const float* scales, Input from,
                 Output to);

}  // namespace shoal::kernels
