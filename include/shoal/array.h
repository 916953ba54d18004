#pragma once

#include <cstddef>
#include <ranges>
#include <type_traits>

#include "shoal/data_type.h"

namespace shoal {

/// A view of `count` contiguous elements whose type is known at run time. It owns nothing.
template <class Byte>
struct ArrayView {
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const void*, void*>;

  ArrayView() = default;

  ArrayView(Pointer data, std::size_t count, DataType type)
      : data(static_cast<Byte*>(data)), count(count), type(type) {}

  /// From a std::vector, std::span, std::array and the like.
  template <std::ranges::contiguous_range Range>
    requires Element<std::ranges::range_value_t<Range>> &&
             std::is_convertible_v<decltype(std::ranges::data(std::declval<Range&>())), Pointer>
  ArrayView(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): constrained
      : ArrayView(std::ranges::data(range), std::ranges::size(range),
                  data_type_of<std::ranges::range_value_t<Range>>()) {}

  /// An Output is also an Input.
  template <class Other>
    requires(std::is_const_v<Byte> && !std::is_const_v<Other>)
  ArrayView(ArrayView<Other> other) : ArrayView(other.data, other.count, other.type) {}

  [[nodiscard]] std::size_t bytes() const { return count * size_of(type); }

  /// `length` elements, starting at element `first`.
  [[nodiscard]] ArrayView slice(std::size_t first, std::size_t length) const {
    return {data + first * size_of(type), length, type};
  }

  Byte* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::byte;
};

using Input = ArrayView<const std::byte>;
using Output = ArrayView<std::byte>;

}  // namespace shoal
