#include "shoal/data_type.h"

#include <array>
#include <utility>

namespace shoal {

std::string_view name_of(DataType type) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"bool",       "uint8",         "int8",        "uint16",          "int16",
       "uint32",     "int32",         "uint64",      "int64",           "float16",
       "bfloat16",   "float32",       "float64",     "complex32",       "complex64",
       "complex128", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz",
       "byte"});
  static_assert(names.size() == static_cast<std::size_t>(DataType::byte) + 1);
  return names.at(std::to_underlying(type));
}

}  // namespace shoal
