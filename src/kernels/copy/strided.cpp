#include "kernels/copy/strided.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/numbers.h"

namespace shoal::kernels {
namespace {

// One side of a copy of a matrix. The steps are in bytes.
struct Plane {
  [[nodiscard]] std::byte* at(std::int64_t row, std::int64_t column) const {
    return first + row * row_step + column * column_step;
  }
  [[nodiscard]] Plane transposed() const { return {first, column_step, row_step}; }

  std::byte* first;
  std::int64_t row_step;
  std::int64_t column_step;
};

// With a constant size, an element's copy is one load and one store.
template <std::int64_t Width>
void copy_by_rows(Plane to, Plane from, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    if (to.column_step == Width && from.column_step == Width) {
      std::memcpy(to.at(row, 0), from.at(row, 0), columns * Width);
      continue;
    }
#pragma GCC unroll 8
    for (std::int64_t column = 0; column < columns; ++column) {
      std::memcpy(to.at(row, column), from.at(row, column), Width);
    }
  }
}

constexpr std::int64_t tile_side = 64;

// For up to `tile_side` rows, where the source runs along them and the target across. Going
// through a tile lets both be swept a whole cache line at a time.
template <std::int64_t Width>
void copy_through_tile(Plane to, Plane from, std::int64_t rows, std::int64_t columns) {
  alignas(64) std::array<std::byte, tile_side * tile_side * Width> memory;
  const Plane tile{memory.data(), tile_side * Width, Width};
  copy_by_rows<Width>(tile, from, rows, columns);
  for (std::int64_t column = 0; column < columns; ++column) {
    if (rows == tile_side && to.row_step == Width) {
      // The processor does not follow this many streams, so the next tile is fetched here.
      for (std::int64_t at = 0; at <= tile_side * Width; at += 64) {
        __builtin_prefetch(from.at(tile_side + column, 0) + at);
        __builtin_prefetch(to.at(tile_side, column) + at, 1);
      }
      // Constant steps and a constant count, which the compiler turns into vector stores.
      std::byte* out = to.at(0, column);
      for (std::int64_t row = 0; row < tile_side; ++row) {
        std::memcpy(out + row * Width, &memory[(row * tile_side + column) * Width], Width);
      }
    } else {
      copy_by_rows<Width>({to.at(0, column), 0, to.row_step},
                          {tile.at(0, column), 0, tile.row_step}, 1, rows);
    }
  }
}

template <std::int64_t Width>
void copy_plane(Plane to, Plane from, std::int64_t rows, std::int64_t columns) {
  const auto runs_along_rows = [](const Plane& plane) {
    return std::abs(plane.column_step) <= std::abs(plane.row_step);
  };
  const bool is_thin = std::min(rows, columns) < 8;
  if (is_thin ? columns < rows : !runs_along_rows(from)) {
    to = to.transposed();
    from = from.transposed();
    std::swap(rows, columns);
  }
  if (is_thin || runs_along_rows(to)) return copy_by_rows<Width>(to, from, rows, columns);
  for (std::int64_t column = 0; column < columns; column += tile_side) {
    for (std::int64_t row = 0; row < rows; row += tile_side) {
      copy_through_tile<Width>({to.at(row, column), to.row_step, to.column_step},
                               {from.at(row, column), from.row_step, from.column_step},
                               std::min(tile_side, rows - row),
                               std::min(tile_side, columns - column));
    }
  }
}

auto* plane_copier(std::int64_t width) {
  switch (width) {
    case 1:
      return copy_plane<1>;
    case 2:
      return copy_plane<2>;
    case 4:
      return copy_plane<4>;
    case 8:
      return copy_plane<8>;
    default:
      return copy_plane<16>;
  }
}

}  // namespace

Strided::Strided(std::byte* first, std::int64_t width, std::span<const std::int64_t> shape,
                 std::span<const std::int64_t> strides)
    : first_(first), width_(width) {
  std::int64_t dense_stride = 1;
  for (std::size_t i = shape.size(); i-- > 0; dense_stride *= shape[i]) {
    if (shape[i] == 1) continue;  // Its stride may be anything.
    const Axis axis{shape[i], (strides.empty() ? dense_stride : strides[i]) * width,
                    dense_stride * width};
    if (!axes_.empty() && axis.step == axes_.back().length * axes_.back().step) {
      axes_.back().length *= axis.length;
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({1, width, width});
}

// The array is a stack of matrices. Their columns are its innermost axis, and their rows the other
// axis with the shortest step. A task is a block of one matrix.
void Strided::copy(std::byte* dense, bool packs, const ParallelFor& parallel_for) const {
  const Axis columns = axes_.front();
  std::vector<Axis> outer(axes_.begin() + 1, axes_.end());
  std::ranges::sort(outer, {}, [](const Axis& axis) { return std::abs(axis.step); });
  if (outer.empty()) outer.push_back({1, 0, 0});
  const Axis rows = outer.front();

  constexpr std::int64_t block_elements = 1 << 16;
  // Scattered writes cost more than scattered reads, so a block is long where the target runs.
  const bool is_tall = !packs && std::abs(rows.step) < std::abs(columns.step);
  const std::int64_t least_height = std::min(rows.length, is_tall ? 16 * tile_side : tile_side);
  const std::int64_t width = std::min(columns.length, block_elements / least_height);
  const std::int64_t height = block_elements / width;
  const auto across = static_cast<std::int64_t>(divide_up(columns.length, width));
  const auto down = static_cast<std::int64_t>(divide_up(rows.length, height));
  std::int64_t blocks = across * down;
  for (const Axis& axis : std::span(outer).subspan(1)) blocks *= axis.length;

  auto* const copy_block = plane_copier(width_);
  const auto task = [&](std::size_t first, std::size_t last) {
    for (auto block = static_cast<std::int64_t>(first); std::cmp_less(block, last); ++block) {
      Plane spread{first_, rows.step, columns.step};
      Plane packed{dense, rows.dense_step, columns.dense_step};
      const std::int64_t column = block % across * width;
      const std::int64_t row = block / across % down * height;
      spread.first = spread.at(row, column);
      packed.first = packed.at(row, column);
      std::int64_t rest = block / across / down;
      for (const Axis& axis : std::span(outer).subspan(1)) {
        spread.first += rest % axis.length * axis.step;
        packed.first += rest % axis.length * axis.dense_step;
        rest /= axis.length;
      }
      copy_block(packs ? packed : spread, packs ? spread : packed,
                 std::min(height, rows.length - row), std::min(width, columns.length - column));
    }
  };
  const std::int64_t elements = axes_.back().length * axes_.back().dense_step / width_;
  elements <= block_elements ? task(0, blocks) : parallel_for(blocks, task);
}

bool Strided::may_overlap_itself() const {
  std::vector<Axis> axes = axes_;
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.step); });
  std::int64_t extent = width_;
  for (const Axis& axis : axes) {
    if (std::abs(axis.step) < extent) return true;
    extent += (axis.length - 1) * std::abs(axis.step);
  }
  return false;
}

void Strided::pack(std::byte* to, const ParallelFor& parallel_for) const {
  copy(to, true, parallel_for);
}

void Strided::unpack(const std::byte* from, const ParallelFor& parallel_for) const {
  copy(const_cast<std::byte*>(from), false, parallel_for);
}

}  // namespace shoal::kernels
