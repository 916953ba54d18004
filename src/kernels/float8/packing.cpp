#include "kernels/float8/packing.h"

#include <algorithm>
#include <array>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/float8/packing.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/float8/float8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// A block in float32, with room for whole vectors.
struct Block {
  [[nodiscard]] HWY_INLINE Floats get(Stretch stretch) const {
    return hn::Load(FloatTag(), values + stretch.at);
  }
  HWY_INLINE void set(Stretch stretch, Floats v) { hn::Store(v, FloatTag(), values + stretch.at); }

  // Sets each stretch to what `formula` gives for it, and returns the largest magnitude.
  template <class Formula>
  HWY_INLINE float fill(std::size_t count, const Formula& formula) {
    Ints largest = ints(0);
    for_each_stretch(count, [&](Stretch stretch) {
      const Floats v = formula(stretch);
      set(stretch, v);
      largest = hn::Max(largest, magnitude_bits(v));
    });
    return largest_lane(largest);
  }

  HWY_ALIGN float values[packed_block];
};

template <Packing Form>
constexpr float8::Format format_of =
    Form == Packing::second_moment ? float8::unsigned_e5m3 : float8::e4m3fn;

template <Packing Form>
HWY_FLATTEN HWY_NOINLINE void add_record(const std::byte* record, std::size_t count, Block& sum) {
  float unit = 1;
  if constexpr (Form != Packing::bfloat16) std::memcpy(&unit, record, sizeof unit);
  for_each_stretch(count, [&](Stretch stretch) {
    if constexpr (Form == Packing::bfloat16) {
      sum.set(stretch, sum.get(stretch) + stretch.load<BFloat16>(record));
    } else {
      const Floats v = decode_finite(format_of<Form>, stretch.load<Codes>(record + sizeof unit));
      sum.set(stretch, sum.get(stretch) + v * floats(unit));
    }
  });
}

template <Packing Form>
HWY_FLATTEN HWY_NOINLINE void write_record(const Block& block, std::size_t count, float amax,
                                           std::uint32_t seed, std::size_t element,
                                           std::byte* record) {
  if constexpr (Form == Packing::bfloat16) {
    return for_each_stretch(
        count, [&](Stretch stretch) { stretch.store<BFloat16>(block.get(stretch), record); });
  }
  constexpr bool is_moment = Form != Packing::float8;
  const float unit = float8::unit_for(format_of<Form>, amax, is_moment);
  std::memcpy(record, &unit, sizeof unit);
  const Floats scale = floats(1 / unit);
  for_each_stretch(count, [&](Stretch stretch) {
    const Floats v = block.get(stretch);
    Ints codes =
        encode_finite<is_moment>(format_of<Form>, v * scale, dithers(seed, element + stretch.at));
    if constexpr (Form == Packing::second_moment) {
      codes = hn::Max(codes, hn::Min(magnitude_bits(v), ints(1)));
    }
    stretch.store<Codes>(codes, record + sizeof unit);
  });
}

constexpr std::array record_adders{add_record<Packing::bfloat16>, add_record<Packing::float8>,
                                   add_record<Packing::float8>, add_record<Packing::second_moment>};
constexpr std::array record_writers{write_record<Packing::bfloat16>, write_record<Packing::float8>,
                                    write_record<Packing::first_moment>,
                                    write_record<Packing::second_moment>};

template <class Format>
HWY_FLATTEN HWY_NOINLINE float read_values(const std::byte* values, const std::byte* base,
                                           std::size_t count, Block& block) {
  return block.fill(count, [=](Stretch stretch) {
    const Floats v = stretch.load<Format>(values);
    if (base == nullptr) return v;
    // Infinity and NaN differ from themselves by nothing.
    const Floats old = stretch.load<Format>(base);
    return as_floats(hn::IfThenZeroElse(as_ints(v) == as_ints(old), as_ints(v - old)));
  });
}

HWY_FLATTEN HWY_NOINLINE float add_residuals(const std::uint16_t* residuals, std::size_t count,
                                             float amax, Block& block) {
  Ints largest = ints(0);
  for_each_stretch(count, [&](Stretch stretch) {
    largest = hn::Max(largest, magnitude_bits(stretch.load<BFloat16>(residuals)));
  });
  if (largest_lane(largest) > amax / 4) return amax;
  return block.fill(count, [&](Stretch stretch) {
    return block.get(stretch) + stretch.load<BFloat16>(residuals);
  });
}

HWY_FLATTEN HWY_NOINLINE void keep_residuals(const Block& wanted, const Block& sent,
                                             std::size_t count, std::uint16_t* residuals) {
  for_each_stretch(count, [&](Stretch stretch) {
    const Floats lost = wanted.get(stretch) - sent.get(stretch);
    stretch.store<BFloat16>(hn::IfThenElseZero(hn::IsFinite(lost), lost), residuals);
  });
}

void pack(Packing packing, Input values, std::byte* packed, const PackOptions& options) {
  const auto form = static_cast<std::size_t>(packing);
  for (std::size_t at = 0; at < values.count; at += packed_block) {
    const std::size_t count = std::min(packed_block, values.count - at);
    std::byte* record = packed + packed_bytes(packing, at);
    Block block;
    float amax = 0;
    with_format(values.type, [&]<class Format>(Format) {
      const std::byte* base = options.base == nullptr ? nullptr : options.base + at * Format::size;
      amax = read_values<Format>(values.data + at * Format::size, base, count, block);
    });
    if (options.residuals != nullptr) {
      amax = add_residuals(options.residuals + at, count, amax, block);
    }
    record_writers[form](block, count, amax, options.seed, options.first_element + at, record);
    if (options.residuals != nullptr) {
      Block sent{};
      record_adders[form](record, count, sent);
      keep_residuals(block, sent, count, options.residuals + at);
    }
  }
}

template <class Format>
HWY_FLATTEN HWY_NOINLINE void unpack_as(Packing packing, std::span<const std::byte* const> packed,
                                        Output output, const std::byte* base, float divisor) {
  for (std::size_t at = 0; at < output.count; at += packed_block) {
    const std::size_t count = std::min(packed_block, output.count - at);
    const std::size_t skip = at * Format::size;
    Block sum;
    for_each_stretch(count, [&](Stretch stretch) {
      sum.set(stretch, base == nullptr ? floats(-0.0f) : stretch.load<Format>(base + skip));
    });
    for (const std::byte* array : packed) {
      record_adders[static_cast<std::size_t>(packing)](array + packed_bytes(packing, at), count,
                                                       sum);
    }
    for_each_stretch(count, [&](Stretch stretch) {
      const Floats v = sum.get(stretch);
      stretch.store<Format>(divisor == 1 ? v : v / floats(divisor), output.data + skip);
    });
  }
}

void unpack(Packing packing, std::span<const std::byte* const> packed, Output output,
            const std::byte* base, float divisor) {
  with_format(output.type, [&]<class Format>(Format) {
    unpack_as<Format>(packing, packed, output, base, divisor);
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(pack);
HWY_EXPORT(unpack);

void pack(Packing packing, Input values, std::byte* packed, const PackOptions& options) {
  HWY_DYNAMIC_DISPATCH(pack)(packing, values, packed, options);
}

void unpack(Packing packing, std::span<const std::byte* const> packed, Output output,
            const std::byte* base, float divisor) {
  HWY_DYNAMIC_DISPATCH(unpack)(packing, packed, output, base, divisor);
}

}  // namespace shoal::kernels
#endif
