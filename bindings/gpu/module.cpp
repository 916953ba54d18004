// shoal._gpu_kernels: gpu/kernels.h, with addresses as integers and types by torch's names.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/gpu/api.h"

namespace py = pybind11;

namespace shoal::gpu {
namespace {

using Address = std::uintptr_t;
using QueueTuple = std::tuple<int, Address>;
using ArrayTuple = std::tuple<Address, std::size_t, int>;
using MatrixTuple = std::tuple<Address, int, std::size_t, std::size_t, std::size_t>;
using CastTuple = std::tuple<Address, bool, bool, Address, Address, Address>;
using TensorTuple = std::tuple<ArrayTuple, ArrayTuple, Address, Address, Address, std::int64_t,
                               std::uint64_t, std::size_t>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Queue queue_of(const QueueTuple& tuple) {
  return {std::get<0>(tuple), at<void>(std::get<1>(tuple))};
}

Output array_of(const ArrayTuple& tuple) {
  const auto [data, count, type] = tuple;
  return {at<void>(data), count, static_cast<DataType>(type)};
}

std::vector<Input> arrays_of(const std::vector<ArrayTuple>& tuples) {
  std::vector<Input> arrays;
  for (const ArrayTuple& tuple : tuples) arrays.emplace_back(array_of(tuple));
  return arrays;
}

Matrix matrix_of(const MatrixTuple& tuple) {
  const auto [data, type, rows, columns, row_stride] = tuple;
  return {at<std::byte>(data), static_cast<DataType>(type), rows, columns, row_stride};
}

Cast cast_of(const CastTuple& tuple) {
  const auto [codes, by_rows, knows_amaxes, amaxes, scales, reciprocals] = tuple;
  return {at<std::uint8_t>(codes), by_rows,           knows_amaxes,
          at<float>(amaxes),       at<float>(scales), at<float>(reciprocals)};
}

// That type belongs to the torch module, which has another pybind11.
kernels::UpdateSettings settings_of(const py::handle& settings) {
  const auto number = [&](const char* name) { return settings.attr(name).cast<double>(); };
  const auto flag = [&](const char* name) { return settings.attr(name).cast<bool>(); };
  return {.rule = kernels::Rule::adam,
          .learning_rate = number("learning_rate"),
          .weight_decay = number("weight_decay"),
          .beta1 = number("beta1"),
          .beta2 = number("beta2"),
          .epsilon = number("epsilon"),
          .decoupled_decay = flag("decoupled_decay"),
          .maximize = flag("maximize")};
}

}  // namespace

PYBIND11_MODULE(_gpu_kernels, module) {
  const auto code = [](DataType type) { return static_cast<int>(type); };
  module.attr("TYPES") =
      std::map<std::string, int>{{"float16", code(DataType::float16)},
                                 {"bfloat16", code(DataType::bfloat16)},
                                 {"float32", code(DataType::float32)},
                                 {"float8_e4m3fn", code(DataType::float8_e4m3fn)},
                                 {"float8_e5m2", code(DataType::float8_e5m2)}};

  module.attr("MEASURE_ADDRESS") = reinterpret_cast<Address>(&measure);
  module.def("room_to_measure", [](const std::vector<ArrayTuple>& arrays) {
    return room_to_measure(arrays_of(arrays));
  });
  module.def("measure", [](QueueTuple queue, const std::vector<ArrayTuple>& arrays, Address room,
                           Address results) {
    measure(queue_of(queue), arrays_of(arrays), at<std::byte>(room), at<double>(results));
  });
  module.def("adam", [](QueueTuple queue, const py::handle& settings, bool moments_are_packed,
                        Address factor, Address skip, const std::vector<TensorTuple>& tuples) {
    std::vector<AdamTensor> tensors;
    for (const auto& [weights, gradient, master, first, second, step, seed, element] : tuples) {
      tensors.push_back({array_of(weights), array_of(gradient), at<std::byte>(master),
                         at<std::byte>(first), at<std::byte>(second), step, seed, element});
    }
    adam(queue_of(queue),
         {settings_of(settings), moments_are_packed, at<double>(factor), at<float>(skip)}, tensors);
  });
  module.def("cast", [](QueueTuple queue, MatrixTuple matrix, int type, bool power_of_two,
                        CastTuple straight, CastTuple transposed) {
    cast(queue_of(queue), matrix_of(matrix), {static_cast<DataType>(type), power_of_two},
         cast_of(straight), cast_of(transposed));
  });
}

}  // namespace shoal::gpu
