#pragma once

#include "collectives/call.h"
#include "kernels/float8/packing.h"

namespace shoal {

// Packs one call's chunks for the network, and unpacks them. It is false if they travel as they
// are.
class WireCodec {
 public:
  WireCodec() = default;

  explicit WireCodec(const Call& call)
      : wire_(narrows(call.wire.format, call.type) ? call.wire : Wire()),
        packing_(wire_.format == WireFormat::float8 ? kernels::Packing::float8
                                                    : kernels::Packing::bfloat16) {}

  explicit operator bool() const { return wire_.format != WireFormat::exact; }

  // For a reduction in which this rank packs `count` elements. Calls of one shape pack their chunks
  // in one order, so each finds its residuals after those of the chunk before.
  void feed_back(std::size_t count) {
    if (wire_.residuals == nullptr) return;
    if (wire_.residuals->size() != count) wire_.residuals->assign(count, 0);
    residuals_ = wire_.residuals->data();
  }

  // The bytes of `slot` that its elements take on the wire.
  [[nodiscard]] Output room(Output slot) const {
    if (!*this) return slot;
    return {slot.data, kernels::packed_bytes(packing_, slot.count), DataType::byte};
  }

  // `values` may be in `slot`. `output` is where the result of an all_gather will be unpacked.
  Input pack(Input values, Output slot, Input output = {}) {
    kernels::pack(packing_, values, slot.data, {base_in(output), residuals_});
    if (residuals_ != nullptr) residuals_ += values.count;
    return room(slot);
  }

  void unpack(const std::byte* packed, Output output) const {
    kernels::unpack(packing_, {&packed, 1}, output, base_in(output));
  }

  // This node's part has not been rounded. It comes first, and then the others in their order.
  void combine(const std::byte* own, std::span<const std::byte* const> others, double divisor,
               Output result) const {
    kernels::unpack(packing_, others, result, own, divisor == 0 ? 1 : static_cast<float>(divisor));
  }

 private:
  [[nodiscard]] const std::byte* base_in(Input output) const {
    return wire_.as_difference ? output.data : nullptr;
  }

  Wire wire_;
  kernels::Packing packing_{};
  std::uint16_t* residuals_ = nullptr;
};

}  // namespace shoal
