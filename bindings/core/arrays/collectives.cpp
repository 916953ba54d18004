// The collectives' Python signatures. Each says which arrays it reads and writes.

#include "collectives.h"

#include <algorithm>
#include <array>

namespace py = pybind11;
using namespace py::literals;

namespace shoal::array_binding {
namespace {

ReduceOp op_named(std::string_view name) {
  using enum ReduceOp;
  constexpr std::array ops{sum, avg, product, min, max, bit_and, bit_or, bit_xor};
  const auto found = std::ranges::find(ops, name, [](ReduceOp op) { return name_of(op); });
  if (found != ops.end()) return *found;
  std::string problem = "`op` is \"" + std::string(name.substr(0, 100)) + "\", not one of";
  for (const ReduceOp op : ops) (problem += op == sum ? " " : ", ") += name_of(op);
  throw Unusable(problem);
}

// In place, unless there is an `out`.
std::pair<Input, Output> borrow_reduced(BorrowedArrays& borrowed, py::handle array,
                                        py::handle out) {
  if (!out.is_none()) return {borrowed.read(array, "array"), borrowed.write(out, "out")};
  const Output data = borrowed.update(array, "array");
  return {data, data};
}

py::object barrier(ArrayGroup& group, bool is_async) {
  return group.collective("barrier", is_async, [](BorrowedArrays&) {
    return [](Communicator& comm) { comm.barrier(); };
  });
}

py::object broadcast(ArrayGroup& group, py::handle array, int root, bool is_async) {
  return group.collective("broadcast", is_async, [&](BorrowedArrays& borrowed) {
    // The root's array is never written to.
    const Input data = root == group.comm().rank() ? borrowed.read(array, "array")
                                                   : borrowed.write(array, "array");
    return [=](Communicator& comm) {
      comm.broadcast({const_cast<std::byte*>(data.data), data.count, data.type}, root);
    };
  });
}

py::object all_reduce(ArrayGroup& group, py::handle array, py::handle out, std::string_view op,
                      bool is_async) {
  return group.collective("all_reduce", is_async, [&](BorrowedArrays& borrowed) {
    return [op = op_named(op), data = borrow_reduced(borrowed, array, out)](Communicator& comm) {
      comm.all_reduce(data.first, data.second, op);
    };
  });
}

py::object reduce(ArrayGroup& group, py::handle array, py::handle out, int root,
                  std::string_view op, bool is_async) {
  return group.collective("reduce", is_async, [&](BorrowedArrays& borrowed) {
    const auto data = root == group.comm().rank()
                          ? borrow_reduced(borrowed, array, out)
                          : std::pair(borrowed.read(array, "array"), Output());
    return [=, op = op_named(op)](Communicator& comm) {
      comm.reduce(data.first, data.second, root, op);
    };
  });
}

py::object reduce_scatter(ArrayGroup& group, py::handle array, py::handle out, std::string_view op,
                          bool is_async) {
  return group.collective("reduce_scatter", is_async, [&](BorrowedArrays& borrowed) {
    return [op = op_named(op), inputs = borrowed.read_parts(array, "array"),
            output = borrowed.write(out, "out")](Communicator& comm) {
      std::visit([&](const auto& parts) { comm.reduce_scatter(parts, output, op); }, inputs);
    };
  });
}

py::object all_gather(ArrayGroup& group, py::handle array, py::handle out, bool is_async) {
  return group.collective("all_gather", is_async, [&](BorrowedArrays& borrowed) {
    return [input = borrowed.read(array, "array"),
            outputs = borrowed.write_parts(out, "out")](Communicator& comm) {
      std::visit([&](const auto& parts) { comm.all_gather(input, parts); }, outputs);
    };
  });
}

py::object gather(ArrayGroup& group, py::handle array, py::handle out, int root, bool is_async) {
  return group.collective("gather", is_async, [&](BorrowedArrays& borrowed) {
    const bool is_root = root == group.comm().rank();
    return [root, input = borrowed.read(array, "array"),
            outputs = is_root ? borrowed.write_parts(out, "out") : Output()](Communicator& comm) {
      std::visit([&](const auto& parts) { comm.gather(input, parts, root); }, outputs);
    };
  });
}

py::object scatter(ArrayGroup& group, py::handle array, py::handle out, int root, bool is_async) {
  return group.collective("scatter", is_async, [&](BorrowedArrays& borrowed) {
    const bool is_root = root == group.comm().rank();
    return [root, inputs = is_root ? borrowed.read_parts(array, "array") : Input(),
            output = borrowed.write(out, "out")](Communicator& comm) {
      std::visit([&](const auto& parts) { comm.scatter(parts, output, root); }, inputs);
    };
  });
}

py::object all_to_all(ArrayGroup& group, py::handle array, py::handle out, bool is_async) {
  return group.collective("all_to_all", is_async, [&](BorrowedArrays& borrowed) {
    auto inputs = borrowed.read_parts(array, "array");
    auto outputs = borrowed.write_parts(out, "out");
    if (inputs.index() != outputs.index()) {
      throw Unusable("`array` and `out` must both be arrays, or both be lists of arrays");
    }
    return [inputs = std::move(inputs), outputs = std::move(outputs)](Communicator& comm) {
      inputs.index() == 0 ? comm.all_to_all(std::get<0>(inputs), std::get<0>(outputs))
                          : comm.all_to_all(std::get<1>(inputs), std::get<1>(outputs));
    };
  });
}

}  // namespace

void define_collectives(py::class_<ArrayGroup>& group) {
  const py::arg array("array");
  const py::arg out("out");
  const py::arg_v no_out = "out"_a = py::none();
  const py::arg_v root = "root"_a = 0;
  const py::arg_v op = "op"_a = "sum";
  const py::arg_v is_async = "async_op"_a = false;
  const py::kw_only named;

  group.def("barrier", barrier, named, is_async, "Returns when every rank has called it.")
      .def("broadcast", broadcast, array, named, root, is_async,
           "Copies the root's `array` to every other rank's.")
      .def("all_reduce", all_reduce, array, no_out, named, op, is_async,
           "Combines the ranks' arrays, into `out` or else in place.")
      .def("reduce", reduce, array, no_out, named, root, op, is_async,
           "As all_reduce, but only the root gets the result.")
      .def("reduce_scatter", reduce_scatter, array, out, named, op, is_async,
           "Combines the ranks' arrays, and gives each rank its part of the result.")
      .def("all_gather", all_gather, array, out, named, is_async,
           "Puts each rank's `array` in that rank's part of `out`.")
      .def("gather", gather, array, no_out, named, root, is_async,
           "As all_gather, but only the root needs an `out`.")
      .def("scatter", scatter, array, out, named, root, is_async,
           "Gives each rank its part of the root's `array`. The others' may be None.")
      .def("all_to_all", all_to_all, array, out, named, is_async,
           "Sends each rank its part of `array`, and puts what it sends in its part of `out`.");
}

}  // namespace shoal::array_binding
