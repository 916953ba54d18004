#include "kernels/float8/quantize.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/numbers.h"

namespace shoal::kernels {
namespace {

// Threads share out runs of about this many elements.
constexpr std::size_t task_elements = 16 * kib;
// A tile of up to this many is one thread's, which finds it in the cache on the second pass.
constexpr std::size_t largest_private_tile = 128 * kib;

float8::Format format_of(DataType type) {
  if (type == DataType::float8_e4m3fn) return float8::e4m3fn;
  if (type == DataType::float8_e5m2) return float8::e5m2;
  return type == DataType::float8_e4m3fnuz ? float8::e4m3fnuz : float8::e5m2fnuz;
}

// The same blocks in one long row, if each is contiguous.
Grid simplified(Grid grid) {
  grid.block_rows = std::min(grid.block_rows, grid.rows);
  grid.block_columns = std::min(grid.block_columns, grid.columns);
  const bool is_contiguous = grid.block_columns == grid.columns ||
                             (grid.block_rows == 1 && grid.columns % grid.block_columns == 0);
  if (!is_contiguous) return grid;
  return {1, grid.rows * grid.columns, 1, grid.block_rows * grid.block_columns};
}

std::size_t blocks_in(const Grid& grid) {
  return divide_up(grid.rows, grid.block_rows) * divide_up(grid.columns, grid.block_columns);
}

// A contiguous part of a matrix that consists of whole blocks.
struct Tile {
  template <class Array>
  [[nodiscard]] Array of(Array matrix) const {
    return matrix.slice(first, count());
  }
  [[nodiscard]] std::size_t count() const { return grid.rows * grid.columns; }

  // Calls `visit` with parts that make up the tile.
  template <class Visit>
  void share(const Visit& visit) const {
    if (threads == nullptr) return visit({grid, 0, count()});
    (*threads)(divide_up(count(), task_elements), [&](std::size_t first, std::size_t last) {
      visit({grid, first * task_elements, std::min(last * task_elements, count())});
    });
  }

  Grid grid;
  std::size_t first;
  std::size_t first_block;
  const ParallelFor* threads;  // Null if the tile is one thread's.
};

template <class Visit>
void for_each_tile(Grid grid, const ParallelFor& parallel_for, const Visit& visit) {
  if (grid.rows * grid.columns == 0) return;
  grid = simplified(grid);
  const std::size_t count = grid.rows * grid.columns;
  // The shortest run of whole blocks, and how many they are.
  const bool is_flat = grid.rows == 1;
  const std::size_t band = is_flat ? grid.block_columns : grid.block_rows * grid.columns;
  const std::size_t band_blocks = is_flat ? 1 : divide_up(grid.columns, grid.block_columns);
  const std::size_t length = round_up(task_elements, band);
  const bool is_private = length <= largest_private_tile;

  const auto visit_tiles = [&](std::size_t first_tile, std::size_t last_tile) {
    for (std::size_t at = first_tile * length; at < last_tile * length; at += length) {
      Tile tile{grid, at, at / band * band_blocks, is_private ? nullptr : &parallel_for};
      const std::size_t elements = std::min(length, count - at);
      is_flat ? tile.grid.columns = elements : tile.grid.rows = elements / grid.columns;
      visit(tile);
    }
  };
  const std::size_t tiles = divide_up(count, length);
  is_private&& tiles > 1 ? parallel_for(tiles, visit_tiles) : visit_tiles(0, tiles);
}

std::vector<float> amaxes_of(const Tile& tile, Input values) {
  std::vector<float> amaxes;
  std::mutex mutex;
  tile.share([&](const GridPart& part) {
    std::vector<float> found(blocks_in(tile.grid));
    raise_amaxes(part, values, found.data());
    const std::lock_guard lock(mutex);
    for (std::size_t i = 0; i < amaxes.size(); ++i) {
      found[i] = std::ranges::max(found[i], amaxes[i], {}, float8::bits_of);
    }
    amaxes = std::move(found);
  });
  return amaxes;
}

// Returns the scale, and stores it in `stored` unless that is null.
float choose_scale(ScaleRule rule, float8::Format format, float amax, std::byte* stored) {
  if (rule == ScaleRule::e8m0) {
    const std::uint8_t code = float8::e8m0_for(format, amax);
    if (stored != nullptr) *stored = std::byte{code};
    return float8::scale_of_e8m0(code);
  }
  float scale = rule == ScaleRule::one ? 1 : float8::scale_for(format, amax);
  if (rule == ScaleRule::power_of_two) scale = float8::power_of_two_for(scale);
  if (stored != nullptr) std::memcpy(stored, &scale, sizeof scale);
  return scale;
}

}  // namespace

void quantize(Grid grid, ScaleRule rule, DataType type, Input from, Output to, Output scales,
              const ParallelFor& parallel_for) {
  const float8::Format format = format_of(type);
  const auto choose = [=](std::size_t block, float amax) {
    return choose_scale(rule, format, amax,
                        scales.count == 0 ? nullptr : scales.slice(block, 1).data);
  };
  // An empty matrix can still have scales.
  for (std::size_t block = 0; block < scales.count && from.count == 0; ++block) choose(block, 0);

  for_each_tile(grid, parallel_for, [&](const Tile& tile) {
    std::vector<float> factors = rule == ScaleRule::one ? std::vector<float>(blocks_in(tile.grid))
                                                        : amaxes_of(tile, tile.of(from));
    std::size_t block = tile.first_block;
    for (float& factor : factors) factor = choose(block++, factor);
    tile.share([&](const GridPart& part) {
      scaled_cast(part, format, factors.data(), tile.of(from), tile.of(to));
    });
  });
}

void dequantize(Grid grid, Input codes, Input scales, Output to, const ParallelFor& parallel_for) {
  for_each_tile(grid, parallel_for, [&](const Tile& tile) {
    const Input stored = scales.slice(tile.first_block, blocks_in(tile.grid));
    const auto* factors = reinterpret_cast<const float*>(stored.data);
    std::vector<float> widened;
    if (stored.type != DataType::float32) {
      const auto* bytes = reinterpret_cast<const std::uint8_t*>(stored.data);
      widened.resize(stored.count);
      std::transform(bytes, bytes + stored.count, widened.begin(), float8::scale_of_e8m0);
      factors = widened.data();
    }
    tile.share([&](const GridPart& part) {
      scaled_cast(part, format_of(codes.type), factors, tile.of(codes), tile.of(to));
    });
  });
}

}  // namespace shoal::kernels
