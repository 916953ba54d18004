// shoal._core.DeferredSignals: the part of shoal._signals that no handler may cut in two.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../interrupt.h"

namespace py = pybind11;

namespace shoal::core_binding {
namespace {

class DeferredSignals {
 public:
  explicit DeferredSignals(std::vector<int> numbers) : numbers_(std::move(numbers)) {}

  void enter() {
    if (!binding::can_handle_signals()) return;
    if (block_) throw py::value_error("shoal: call deferred_signals() anew for each block");
    auto block = std::make_unique<Block>(numbers_);
    // A signal that came just before the hold would otherwise be handled inside the block.
    binding::run_signal_handlers();
    block_ = std::move(block);
  }

  void exit(const py::args& /*exception*/) {
    block_.reset();
    binding::run_signal_handlers();
  }

 private:
  struct Block {
    explicit Block(std::span<const int> numbers) : held(numbers) {}

    HeldSignals held;
    UninterruptibleSection section;
  };

  std::vector<int> numbers_;
  std::unique_ptr<Block> block_;
};

}  // namespace

void define_signals(py::module_& module) {
  py::class_<DeferredSignals>(module, "DeferredSignals")
      .def(py::init<std::vector<int>>())
      .def("__enter__", &DeferredSignals::enter)
      .def("__exit__", &DeferredSignals::exit);
}

}  // namespace shoal::core_binding
