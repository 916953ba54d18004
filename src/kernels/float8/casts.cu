// A block takes a tile of 128 by 128 elements, and each of its 16 by 16 threads a patch of 8 by 8,
// which it holds in registers. Tiles and threads are numbered along the rows.

#include "kernels/gpu/elements.cuh"

namespace shoal::gpu {
namespace {

constexpr int patch_side = 8;
constexpr int patches_across = 16;
constexpr int tile_side = patches_across * patch_side;
static_assert(patches_across * patches_across == block_threads && 2 * tile_side == block_threads);

using Codes = Run<std::uint8_t, patch_side>;

template <bool IsE4m3>
struct Encoder {
  static SHOAL_DEVICE float8::Format format() {
    constexpr float8::Format result = IsE4m3 ? float8::e4m3fn : float8::e5m2;
    return result;
  }

  static SHOAL_DEVICE float scale_for(float amax, bool power_of_two) {
    const float scale = float8::scale_for(format(), amax);
    return power_of_two ? float8::power_of_two_for(scale) : scale;
  }

  // The instruction differs from float8::encode() for infinity alone, which its scale of 0 has
  // turned to NaN by now.
  static SHOAL_DEVICE std::uint32_t encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    std::uint16_t pair;
    if constexpr (IsE4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return float8::encode(format(), low) | float8::encode(format(), high) << 8;
#endif
  }

  template <class ValueAt>
  static SHOAL_DEVICE Codes encode(const ValueAt& at) {
    return {{encode_pair(at(0), at(1)) | encode_pair(at(2), at(3)) << 16,
             encode_pair(at(4), at(5)) | encode_pair(at(6), at(7)) << 16}};
  }
};

SHOAL_DEVICE void store_scale(const Cast& cast, std::size_t index, float scale) {
  cast.scales[index] = scale;
  cast.reciprocals[index] = 1 / scale;
}

// One side of a tile: its first row or column, how many it has, and this thread's first in it.
struct Side {
  std::size_t first;
  int count;
  int own;
};

struct Tile {
  SHOAL_DEVICE Tile(const Matrix& matrix, unsigned number) {
    const unsigned across = divide_up(matrix.columns, tile_side);
    const std::size_t row = std::size_t{number / across} * tile_side;
    const std::size_t column = std::size_t{number % across} * tile_side;
    const int thread = threadIdx.x;
    rows = {row, room_from(row, matrix.rows, tile_side), thread / patches_across * patch_side};
    columns = {column, room_from(column, matrix.columns, tile_side),
               thread % patches_across * patch_side};
  }

  // Calls `visit(access, i, at, room)` for the rows of this thread's patch in a matrix.
  template <class T, class Visit>
  SHOAL_DEVICE void for_each_row(const void* data, std::size_t stride, const Visit& visit) const {
    const bool is_full = rows.count == tile_side && columns.count == tile_side;
    const std::size_t corner = (rows.first + rows.own) * stride + columns.first + columns.own;
    with_access(is_full && is_aligned<T, patch_side>(data, stride), [&](auto access) {
#pragma unroll
      for (int i = 0; i < patch_side; ++i) {
        const int room = rows.own + i < rows.count ? columns.count - columns.own : 0;
        visit(access, i, corner + i * stride, room);
      }
    });
  }

  template <class CodesOfRow>
  SHOAL_DEVICE void store(void* data, std::size_t stride, const CodesOfRow& codes_of) const {
    for_each_row<std::uint8_t>(data, stride, [&](auto access, int i, std::size_t at, int room) {
      access.store(codes_of(i), data, at, room);
    });
  }

  // Of the transposed matrix. The thread's patch there is not the transpose of its patch here.
  SHOAL_DEVICE Tile transposed() const {
    Tile tile = *this;
    tile.rows = {columns.first, columns.count, rows.own};
    tile.columns = {rows.first, rows.count, columns.own};
    return tile;
  }

  Side rows;
  Side columns;
};

template <class Format>
struct Patch {
  using Bits = typename Format::Bits;
  // As many as fit in the registers, so that some are loading while others compute.
  static constexpr int resident_blocks = sizeof(Bits) == 2 ? 3 : 2;

  SHOAL_DEVICE Patch(const Matrix& matrix, const Tile& tile) {
    tile.for_each_row<Bits>(matrix.data, matrix.row_stride,
                            [&](auto access, int i, std::size_t at, int room) {
                              access.load(rows[i], matrix.data, at, room);
                            });
  }

  SHOAL_DEVICE float at(int row, int column) const { return Format::widen(rows[row].get(column)); }

  Run<Bits, patch_side> rows[patch_side];
};

// Every thread gets it.
SHOAL_DEVICE std::int32_t largest_in_block(std::int32_t value) {
  __shared__ std::int32_t of_teams[block_threads / 32];
  value = largest_among<32>(value);
  if (threadIdx.x % 32 == 0) of_teams[threadIdx.x / 32] = value;
  __syncthreads();
#pragma unroll
  for (const std::int32_t other : of_teams) value = larger(value, other);
  return value;
}

SHOAL_DEVICE void raise(float* amax, std::int32_t bits) {
  atomicMax(reinterpret_cast<std::int32_t*>(amax), bits);
}

// Those that are not wanted are null.
struct Amaxes {
  float* of_tensor;
  float* of_rows;
  float* of_columns;
};

struct AmaxArguments {
  Matrix matrix;
  Amaxes amaxes;
};

template <class Format>
__global__ void __launch_bounds__(block_threads) raise_amaxes(const AmaxArguments arguments) {
  const Amaxes amaxes = arguments.amaxes;
  const Tile tile(arguments.matrix, blockIdx.x);
  const Patch<Format> patch(arguments.matrix, tile);

  if (amaxes.of_rows != nullptr || amaxes.of_columns != nullptr) {
    // For each row and then each column of the tile, what each patch on it has. The padding spreads
    // them over the banks.
    __shared__ std::int32_t found[2 * tile_side][patches_across + 1];
#pragma unroll
    for (int i = 0; i < patch_side; ++i) {
      std::int32_t of_row = 0;
      std::int32_t of_column = 0;
#pragma unroll
      for (int j = 0; j < patch_side; ++j) {
        of_row = larger(of_row, magnitude_bits(patch.at(i, j)));
        of_column = larger(of_column, magnitude_bits(patch.at(j, i)));
      }
      found[tile.rows.own + i][tile.columns.own / patch_side] = of_row;
      found[tile_side + tile.columns.own + i][tile.rows.own / patch_side] = of_column;
    }
    __syncthreads();
    std::int32_t of_line = 0;
#pragma unroll
    for (int i = 0; i < patches_across; ++i) of_line = larger(of_line, found[threadIdx.x][i]);
    const bool is_row = threadIdx.x < tile_side;
    const int line = threadIdx.x % tile_side;
    const Side side = is_row ? tile.rows : tile.columns;
    float* lines = is_row ? amaxes.of_rows : amaxes.of_columns;
    if (lines != nullptr && line < side.count) raise(lines + side.first + line, of_line);
  }
  if (amaxes.of_tensor == nullptr) return;
  std::int32_t largest = 0;
#pragma unroll
  for (int i = 0; i < patch_side * patch_side; ++i) {
    largest = larger(largest, magnitude_bits(patch.at(i / patch_side, i % patch_side)));
  }
  largest = largest_in_block(largest);
  if (threadIdx.x == 0) raise(amaxes.of_tensor, largest);
}

struct CastArguments {
  Matrix matrix;
  bool power_of_two;
  Cast straight;
  Cast transposed;
};

template <class Format, class Encoder>
__global__ void __launch_bounds__(block_threads, Patch<Format>::resident_blocks)
    cast_tiles(const CastArguments arguments) {
  const Matrix& matrix = arguments.matrix;
  // Backwards, since the cache still holds the tiles that raise_amaxes() read last.
  const Tile tile(matrix, gridDim.x - 1 - blockIdx.x);
  const Patch<Format> patch(matrix, tile);

  // Half of the threads find the scales of the straight matrix's rows, and half of the other's.
  __shared__ float scales[2 * tile_side];
  {
    const bool is_straight = threadIdx.x < tile_side;
    const int line = threadIdx.x % tile_side;
    const Cast cast = is_straight ? arguments.straight : arguments.transposed;
    const Side side = is_straight ? tile.rows : tile.columns;
    const Side other = is_straight ? tile.columns : tile.rows;
    float scale = 0;
    if (cast.codes != nullptr && line < side.count) {
      const std::size_t index = cast.by_rows ? side.first + line : 0;
      scale = Encoder::scale_for(cast.amaxes[index], arguments.power_of_two);
      if (other.first == 0 && index == side.first + line) store_scale(cast, index, scale);
    }
    scales[threadIdx.x] = scale;
  }
  __syncthreads();

  if (arguments.straight.codes != nullptr) {
    tile.store(arguments.straight.codes, matrix.columns, [&](int i) {
      const float scale = scales[tile.rows.own + i];
      return Encoder::encode([&](int j) { return patch.at(i, j) * scale; });
    });
  }
  if (arguments.transposed.codes == nullptr) return;

  // Threads trade patches across the diagonal, so that neighbours write neighbouring bytes. The
  // exclusive or puts the patches of a row, and those of a column, in different banks.
  __shared__ Codes traded[tile_side][patches_across];
  const int slot = (tile.rows.own ^ tile.columns.own) / patch_side;
#pragma unroll
  for (int j = 0; j < patch_side; ++j) {
    const float scale = scales[tile_side + tile.columns.own + j];
    traded[tile.columns.own + j][slot] =
        Encoder::encode([&](int i) { return patch.at(i, j) * scale; });
  }
  __syncthreads();
  tile.transposed().store(arguments.transposed.codes, matrix.rows,
                          [&](int i) { return traded[tile.rows.own + i][slot]; });
}

// A block takes a row, and reads it twice: the second time from the cache.
template <class Format, class Encoder>
__global__ void __launch_bounds__(block_threads) cast_rows(const CastArguments arguments) {
  using Bits = typename Format::Bits;
  constexpr int in_flight = 2;
  constexpr int stride = block_threads * patch_side;
  const Matrix& matrix = arguments.matrix;
  const Bits* row = reinterpret_cast<const Bits*>(matrix.data) + blockIdx.x * matrix.row_stride;
  std::uint8_t* codes = arguments.straight.codes + blockIdx.x * matrix.columns;
  const bool is_whole = is_aligned<Bits, patch_side>(row) && matrix.columns % patch_side == 0 &&
                        is_aligned<std::uint8_t, patch_side>(codes);

  // Calls `visit(access, run, at, room)` for each of this thread's runs.
  const auto sweep = [&](const auto& visit) {
    with_access(is_whole, [&](auto access) {
      for (std::size_t at = threadIdx.x * patch_side; at < matrix.columns;
           at += in_flight * stride) {
        const int room = room_from(at, matrix.columns, in_flight * stride);
        Run<Bits, patch_side> runs[in_flight] = {};
#pragma unroll
        for (int r = 0; r < in_flight; ++r) {
          if (room > r * stride) access.load(runs[r], row, at + r * stride, room - r * stride);
        }
#pragma unroll
        for (int r = 0; r < in_flight; ++r) {
          if (room > r * stride) visit(access, runs[r], at + r * stride, room - r * stride);
        }
      }
    });
  };

  std::int32_t amax = 0;
  sweep([&](auto, const auto& run, std::size_t, int) {
#pragma unroll
    for (int i = 0; i < patch_side; ++i) {
      amax = larger(amax, magnitude_bits(Format::widen(run.get(i))));
    }
  });
  const float found = float8::float_of(largest_in_block(amax));
  const float scale = Encoder::scale_for(found, arguments.power_of_two);
  if (threadIdx.x == 0) {
    arguments.straight.amaxes[blockIdx.x] = found;
    store_scale(arguments.straight, blockIdx.x, scale);
  }
  sweep([&](auto access, const auto& run, std::size_t at, int room) {
    const auto scaled = [&](int i) { return Format::widen(run.get(i)) * scale; };
    access.store(Encoder::encode(scaled), codes, at, room);
  });
}

unsigned checked_blocks(std::size_t blocks) {
  // HIP counts the threads of a launch in 32 bits.
  if (blocks != 0 && blocks < (std::size_t{1} << 32) / block_threads) return blocks;
  throw std::invalid_argument("shoal: this matrix is empty or too large for the GPU kernels");
}

unsigned tiles_of(const Matrix& matrix) {
  return checked_blocks(divide_up(matrix.rows, tile_side) * divide_up(matrix.columns, tile_side));
}

template <class Format>
void find_amaxes(Queue queue, const Matrix& matrix, const Cast& straight, const Cast& transposed) {
  Amaxes wanted{};
  const auto want = [&](const Cast& cast, float*& of_lines, std::size_t lines) {
    float*& amaxes = cast.by_rows ? of_lines : wanted.of_tensor;
    if (cast.codes == nullptr || cast.knows_amaxes || amaxes != nullptr) return;
    amaxes = cast.amaxes;
    clear(queue, amaxes, (cast.by_rows ? lines : 1) * sizeof(float));
  };
  want(straight, wanted.of_rows, matrix.rows);
  want(transposed, wanted.of_columns, matrix.columns);
  if (wanted.of_tensor != nullptr || wanted.of_rows != nullptr || wanted.of_columns != nullptr) {
    launch(queue, raise_amaxes<Format>, tiles_of(matrix), block_threads, {matrix, wanted});
  }
}

template <class Format, class Encoder>
void cast_with(Queue queue, const CastArguments& arguments) {
  const auto& [matrix, power_of_two, straight, transposed] = arguments;
  if (transposed.codes == nullptr && straight.by_rows && !straight.knows_amaxes) {
    return launch(queue, cast_rows<Format, Encoder>, checked_blocks(matrix.rows), block_threads,
                  arguments);
  }
  find_amaxes<Format>(queue, matrix, straight, transposed);
  launch(queue, cast_tiles<Format, Encoder>, tiles_of(matrix), block_threads, arguments);
}

}  // namespace

void cast(Queue queue, const Matrix& matrix, CastRule rule, const Cast& straight,
          const Cast& transposed) {
  const CastArguments arguments{matrix, rule.power_of_two, straight, transposed};
  with_format(matrix.type, [&](auto format) {
    using Format = decltype(format);
    if (rule.type == DataType::float8_e4m3fn)
      return cast_with<Format, Encoder<true>>(queue, arguments);
    if (rule.type == DataType::float8_e5m2)
      return cast_with<Format, Encoder<false>>(queue, arguments);
    throw std::invalid_argument("shoal: the GPU kernels cast to float8_e4m3fn and float8_e5m2");
  });
}

}  // namespace shoal::gpu
