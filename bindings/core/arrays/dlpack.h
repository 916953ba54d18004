// The part of DLPack's binary interface that a consumer needs. Distributions still ship its header
// at 0.6, which cannot tell that an array is read-only.

#pragma once

#include <cstdint>

namespace shoal::dlpack {

inline constexpr std::uint32_t major_version = 1;

enum class DeviceType : std::int32_t {
  cpu = 1,
  cuda = 2,
  cuda_host = 3,
  rocm = 10,
  rocm_host = 11,
  cuda_managed = 13,
  one_api = 14,
};

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  float8_e4m3fn = 10,
  float8_e4m3fnuz = 11,
  float8_e5m2 = 12,
  float8_e5m2fnuz = 13,
};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_id;
  std::int32_t dimensions;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // In elements. Null means row-major with no gaps.
  std::uint64_t byte_offset;
};

// In a capsule named "dltensor".
struct Unversioned {
  Tensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

// In a capsule named "dltensor_versioned". Under another major version only `deleter` is valid.
struct Versioned {
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t copied = 2;

  Version version;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

// The start of the table in an array type's __dlpack_c_exchange_api__.
struct ExchangeApi {
  Version version;
  const void* older_api;
  void (*allocate)();
  int (*export_array)(void* object, Versioned** out);  // 0, or -1 with a Python error set.
};

}  // namespace shoal::dlpack
