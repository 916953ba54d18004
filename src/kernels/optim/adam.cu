// A team of 32 threads takes 256 elements at a time, which is one block of the packed moments. Each
// thread has two runs of four, half a block apart, so that the team's accesses are contiguous.

#include "kernels/gpu/batch.cuh"

#include <cmath>
#include <map>
#include <vector>

#include "kernels/float8/packing.h"

namespace shoal::gpu {
namespace {

using kernels::packed_block;
using kernels::Packing;
using kernels::UpdateSettings;

// A thread is a vector of one lane.
namespace hn {
struct Tag {};
SHOAL_DEVICE float Set(Tag, float value) {  // NOLINT(readability-identifier-naming): Highway's
  return value;
}
SHOAL_DEVICE float Sqrt(float value) {  // NOLINT(readability-identifier-naming): Highway's
  return sqrtf(value);
}
}  // namespace hn

#define SHOAL_FORMULA SHOAL_DEVICE
#include "kernels/optim/adam-inl.h"
#undef SHOAL_FORMULA

constexpr int team = 32;
constexpr int width = 4;
constexpr int runs = packed_block / (team * width);
constexpr int per_thread = runs * width;
constexpr int per_round = block_threads * per_thread;

using Tensors = Batch<AdamTensor, 2 * per_round>;

struct AdamArguments {
  Tensors tensors;
  AdamFormula<float> formula;
  bool maximize;
  const double* gradient_factor;
  const float* skip;
};

// A thread's elements in a team's block.
struct Place {
  static SHOAL_DEVICE int offset(int run) { return (run * team + threadIdx.x % team) * width; }

  std::size_t block;  // Its first element.
  int room;           // Of the block. It may be negative.
};

template <class T>
struct Elements {
  template <class Access>
  SHOAL_DEVICE void load(Access, const void* array, Place place) {
#pragma unroll
    for (int r = 0; r < runs; ++r) {
      Access::load(of[r], array, place.block + place.offset(r), place.room - place.offset(r));
    }
  }

  template <class Access>
  SHOAL_DEVICE void store(Access, void* array, Place place) const {
#pragma unroll
    for (int r = 0; r < runs; ++r) {
      Access::store(of[r], array, place.block + place.offset(r), place.room - place.offset(r));
    }
  }

  SHOAL_DEVICE T get(int i) const { return of[i / width].get(i % width); }
  SHOAL_DEVICE void set(int i, T value) { of[i / width].set(i % width, value); }

  Run<T, width> of[runs];
};

template <Packing>
struct PlainMoment : Elements<float> {
  static SHOAL_DEVICE bool is_aligned(const void* array) {
    return gpu::is_aligned<float, width>(array);
  }
  SHOAL_DEVICE void replace(const Elements<float>& values, std::uint64_t, std::size_t) {
    static_cast<Elements<float>&>(*this) = values;
  }
};

// The layout and the rounding of packing.h.
template <Packing Form>
struct PackedMoment {
  static constexpr bool is_square = Form == Packing::second_moment;

  static SHOAL_DEVICE bool is_aligned(const void*) { return true; }

  static SHOAL_DEVICE float8::Format format() {
    constexpr float8::Format result = is_square ? float8::unsigned_e5m3 : float8::e4m3fn;
    return result;
  }

  static SHOAL_DEVICE float* record(std::byte* array, Place place) {
    constexpr std::size_t bytes = kernels::packed_bytes(Form, packed_block);
    return reinterpret_cast<float*>(array + place.block / packed_block * bytes);
  }

  template <class Access>
  SHOAL_DEVICE void load(Access access, std::byte* array, Place place) {
    unit = place.room > 0 ? *record(array, place) : 0;
    codes.load(access, record(array, place) + 1, {0, place.room});
  }

  // The team's threads have all read the old unit, since they met in replace().
  template <class Access>
  SHOAL_DEVICE void store(Access access, std::byte* array, Place place) const {
    if (place.room > 0 && threadIdx.x % team == 0) *record(array, place) = unit;
    codes.store(access, record(array, place) + 1, {0, place.room});
  }

  SHOAL_DEVICE float get(int i) const {
    return float8::decode_finite(format(), codes.get(i)) * unit;
  }

  // `element` is the number of the block's first.
  SHOAL_DEVICE void replace(const Elements<float>& values, std::uint64_t seeds,
                            std::size_t element) {
    float bounded[per_thread];
    std::int32_t amax = 0;
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const float value = values.get(i);
      bounded[i] = is_square ? kernels::bounded_square(value) : kernels::bounded_mean(value);
      amax = larger(amax, magnitude_bits(bounded[i]));
    }
    unit = float8::unit_for(format(), float8::float_of(largest_among<team>(amax)), true);
    const float scale = 1 / unit;
    codes = {};
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const float dither = float8::dither_for(is_square ? seeds >> 32 : seeds,
                                              element + Place::offset(i / width) + i % width);
      const std::uint8_t code = float8::encode_finite(format(), bounded[i] * scale, dither);
      codes.set(i, is_square && code == 0 && bounded[i] != 0 ? 1 : code);
    }
  }

  float unit;
  Elements<std::uint8_t> codes;
};

template <class Weight, class Gradient, template <Packing> class Moment>
__global__ void __launch_bounds__(block_threads) update(const AdamArguments arguments) {
  using WeightBits = typename Weight::Bits;
  using GradientBits = typename Gradient::Bits;
  constexpr bool has_master = sizeof(WeightBits) < sizeof(float);
  if (*arguments.skip != 0) return;

  const int index = arguments.tensors.index();
  const AdamTensor& tensor = arguments.tensors.entries[index];
  const AdamFormula<float>& formula = arguments.formula;
  const std::uint64_t seeds = kernels::moment_seeds(tensor.seed, tensor.step);
  const auto factor =
      static_cast<float>(*arguments.gradient_factor * (arguments.maximize ? -1 : 1));

  Moment<Packing::first_moment> first;
  Moment<Packing::second_moment> second;
  const bool are_aligned = is_aligned<WeightBits, width>(tensor.weights.data) &&
                           is_aligned<GradientBits, width>(tensor.gradient.data) &&
                           is_aligned<float, width>(tensor.master) &&
                           first.is_aligned(tensor.first_moment) &&
                           second.is_aligned(tensor.second_moment);
  const std::size_t chunk = arguments.tensors.first_element(index);
  const int count = room_from(chunk, tensor.weights.count, Tensors::chunk);

  for (int start = 0; start < count; start += per_round) {
    const int at = start + threadIdx.x / team * packed_block;
    const Place place{chunk + at, count - at};
    const bool is_whole = are_aligned && count - start >= per_round;
    Elements<WeightBits> weights;
    Elements<GradientBits> gradients;
    Elements<float> masters;
    with_access(is_whole, [&](auto access) {
      weights.load(access, tensor.weights.data, place);
      gradients.load(access, tensor.gradient.data, place);
      if constexpr (has_master) masters.load(access, tensor.master, place);
      first.load(access, tensor.first_moment, place);
      second.load(access, tensor.second_moment, place);
    });

    Elements<WeightBits> rounded{};
    Elements<float> means;
    Elements<float> squares;
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      float weight = Weight::widen(weights.get(i));
      if constexpr (has_master) {
        if (Weight::widen(Weight::narrow(masters.get(i))) == weight) weight = masters.get(i);
      }
      float mean = first.get(i);
      float square = second.get(i);
      formula.advance(hn::Tag(), weight, Gradient::widen(gradients.get(i)) * factor, mean, square);
      weight = formula.new_weight(hn::Tag(), weight, mean, square);
      masters.set(i, weight);
      rounded.set(i, Weight::narrow(weight));
      means.set(i, mean);
      squares.set(i, square);
    }
    first.replace(means, seeds, tensor.first_element + place.block);
    second.replace(squares, seeds, tensor.first_element + place.block);

    with_access(is_whole, [&](auto access) {
      rounded.store(access, tensor.weights.data, place);
      if constexpr (has_master) masters.store(access, tensor.master, place);
      first.store(access, tensor.first_moment, place);
      second.store(access, tensor.second_moment, place);
    });
  }
}

using Kernel = void (*)(AdamArguments);

Kernel kernel_for(const AdamTensor& tensor, bool is_packed) {
  const bool is_wide = tensor.gradient.type == DataType::float32;
  if (!is_wide && tensor.gradient.type != tensor.weights.type) {
    throw std::invalid_argument("shoal: a gradient must be float32 or have its weights' type");
  }
  Kernel kernel = nullptr;
  with_format(tensor.weights.type, [&](auto format) {
    using Weight = decltype(format);
    if (is_packed) {
      kernel =
          is_wide ? update<Weight, Float32, PackedMoment> : update<Weight, Weight, PackedMoment>;
    } else {
      kernel = is_wide ? update<Weight, Float32, PlainMoment> : update<Weight, Weight, PlainMoment>;
    }
  });
  return kernel;
}

}  // namespace

void adam(Queue queue, const AdamStep& step, std::span<const AdamTensor> tensors) {
  // Every tensor is checked before any is changed.
  std::map<std::pair<Kernel, std::int64_t>, std::vector<AdamTensor>> alike;
  for (const AdamTensor& tensor : tensors) {
    const bool holds_units =
        is_aligned<float, 1>(tensor.first_moment) && is_aligned<float, 1>(tensor.second_moment);
    if (!holds_units) throw std::invalid_argument("shoal: moments must be aligned to 4 bytes");
    alike[{kernel_for(tensor, step.moments_are_packed), tensor.step}].push_back(tensor);
  }
  for (const auto& group : alike) {
    const auto formula = AdamFormula<float>::at(step.settings, group.first.second);
    Tensors::for_each(
        group.second, [](const AdamTensor& tensor) { return tensor.weights.count; },
        [&](const Tensors& batch) {
          launch(queue, group.first.first, batch.blocks, block_threads,
                 {batch, formula, step.settings.maximize, step.gradient_factor, step.skip});
        });
  }
}

}  // namespace shoal::gpu
