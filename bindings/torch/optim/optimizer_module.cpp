// The optimizer's part of shoal._torch.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"
#include "errors.h"
#include "kernels/api.h"
#include "optim/allocator.h"
#include "optim/device_optimizer.h"
#include "optim/group_exchange.h"
#include "optim/offloaded_optimizer.h"
#include "tensors.h"
#include "training/api.h"

namespace py = pybind11;

namespace shoal::torch_binding {
namespace {

// Python has the parameters' names. It gets a ParameterError as a (text, index) pair.
PyObject* parameter_error = nullptr;

template <class Body>
auto call_natively(const Body& body) {
  try {
    const py::gil_scoped_release released;
    return body();
  } catch (const training::ParameterError& error) {
    PyErr_SetObject(parameter_error, py::make_tuple(error.what(), error.parameter()).ptr());
    throw py::error_already_set();
  } catch (const Error& error) {
    throw_for_torch(error);
  }
}

template <class Route, class Result, class... Arguments>
auto natively(Result (Route::*method)(Arguments...)) {
  return [method](Route& self, Arguments... arguments) {
    return call_natively([&] { return (self.*method)(std::forward<Arguments>(arguments)...); });
  };
}

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

Backend* shoal_backend_of(const Group& group) {
  return dynamic_cast<Backend*>(group->getBackend(c10::kCPU).get());
}

// With no group this rank is alone. One of another backend must be the optimizer's own.
std::unique_ptr<training::Exchange> exchange_for(const std::optional<Group>& group) {
  if (!group) return training::solo_exchange();
  Backend* backend = shoal_backend_of(*group);
  if (backend == nullptr) return exchange_over(*group);
  return training::exchange_over(backend->communicator().split_part(0, "optimizer"));
}

template <class Route>
auto define_route(py::module_& module, const char* name) {
  return py::class_<Route, TorchOptimizer, std::shared_ptr<Route>>(module, name)
      .def("begin_checkpoint", natively(&Route::begin_checkpoint))
      .def("end_checkpoint", natively(&Route::end_checkpoint))
      .def_property(
          "steps", [](Route& self) { return self.core().steps; },
          [](Route& self, const std::vector<std::int64_t>& steps) {
            TORCH_CHECK(steps.size() == self.core().steps.size());
            self.core().steps = steps;
          })
      .def_property_readonly("guard", [](Route& self) { return &self.core().guard; });
}

void define_routes(py::module_& module) {
  using training::GradientEdit;
  using training::OptimizerOptions;
  using training::Slot;

  py::class_<TorchOptimizer, std::shared_ptr<TorchOptimizer>>(module, "Optimizer")
      .def("add", natively(&TorchOptimizer::add))
      .def("set_local", natively(&TorchOptimizer::set_local))
      .def("set_deferring", natively(&TorchOptimizer::set_deferring))
      .def("gradient_norm", natively(&TorchOptimizer::norm))
      .def("scale_gradient_by", natively(&TorchOptimizer::scale_by))
      .def("scale_gradient",
           [](TorchOptimizer& self, int index, double factor) {
             call_natively([&] { self.edit(index, {GradientEdit::Kind::scale, factor}); });
           })
      .def("zero_gradient",
           [](TorchOptimizer& self, int index) {
             call_natively([&] { self.edit(index, {GradientEdit::Kind::zero}); });
           })
      .def("weights_piece", &TorchOptimizer::weights_piece)
      .def("piece_start", [](TorchOptimizer& self, int index) {
        return self.plan().parameters().at(index).piece.first;
      });

  define_route<HostOptimizer>(module, "HostOptimizer")
      .def("step", natively(&HostOptimizer::step))
      .def("state_piece", &HostOptimizer::state_piece)
      .def("pack_moment",
           [](HostOptimizer& self, int index, Slot slot, const at::Tensor& flat) {
             self.core().state().pack(index, slot, array_of(flat, false));
           })
      .def("unpack_moment",
           [](HostOptimizer& self, int index, Slot slot, const at::Tensor& flat) {
             self.core().state().unpack(index, slot, array_of(flat, true));
           })
      .def_property_readonly("weights_are_shared",
                             [](HostOptimizer& self) { return self.core().weights_are_shared(); });

  define_route<DeviceOptimizer>(module, "DeviceOptimizer")
      .def("begin_step",
           [](DeviceOptimizer& self, const std::vector<kernels::UpdateSettings>& settings,
              std::optional<double> max_norm) {
             const auto step = call_natively([&] { return self.begin_step(settings, max_norm); });
             py::list updates;
             for (const auto& [parameter, count, weights, gradient] : step.updates) {
               updates.append(py::make_tuple(parameter, count, weights, gradient));
             }
             return py::make_tuple(updates, step.norms, step.scale_if_finite,
                                   step.scale_if_skipped);
           })
      .def("end_step", natively(&DeviceOptimizer::end_step))
      .def("measure_with",
           [](DeviceOptimizer& self, std::uintptr_t address) {
             self.measure_with(reinterpret_cast<MeasureKernel>(address));
           })
      .def("conclude", [](DeviceOptimizer& self, bool finite) { self.core().conclude(finite); })
      .def("gather", natively(&DeviceOptimizer::gather))
      .def("fingerprints", &DeviceOptimizer::fingerprints)
      .def("refuse_unequal_bucket", natively(&DeviceOptimizer::refuse_unequal_bucket));

  module.def("has_shoal_backend", [](const Group& group) { return !!shoal_backend_of(group); });
  module.def("host_optimizer", [](const std::optional<Group>& group, OptimizerOptions options,
                                  std::optional<c10::Device> offloaded_from) {
    return call_natively([&]() -> std::shared_ptr<HostOptimizer> {
      if (!offloaded_from)
        return TorchOptimizer::create<HostOptimizer>(exchange_for(group), options);
      return TorchOptimizer::create<OffloadedOptimizer>(exchange_for(group), options,
                                                        *offloaded_from);
    });
  });
  module.def("device_optimizer",
             [](const std::optional<Group>& hosts, const std::optional<Group>& devices,
                c10::Device device, bool packs_moments) {
               return call_natively([&] {
                 return TorchOptimizer::create<DeviceOptimizer>(
                     exchange_for(hosts), devices.value_or(Group()), device, packs_moments);
               });
             });
}

}  // namespace

void define_optimizer(py::module_& module) {
  using kernels::Rule;
  using kernels::UpdateSettings;
  using training::OptimizerOptions;
  using training::Slot;
  using training::StepGuard;

  parameter_error = PyErr_NewException("shoal._torch.ParameterError", nullptr, nullptr);
  module.attr("ParameterError") = py::handle(parameter_error);
  module.def("moment_seeds", kernels::moment_seeds);
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("set_backward_scale", TorchOptimizer::set_backward_scale);

  py::class_<OptimizerOptions>(module, "OptimizerOptions")
      .def(py::init([](bool share_weights, WireFormat wire, bool pack_moments) {
        return OptimizerOptions{{}, {}, share_weights, wire, pack_moments};
      }));

  py::class_<UpdateSettings>(module, "UpdateSettings")
      .def_property_readonly("is_adam",
                             [](const UpdateSettings& s) { return s.rule == Rule::adam; })
      .def_readonly("learning_rate", &UpdateSettings::learning_rate)
      .def_readonly("weight_decay", &UpdateSettings::weight_decay)
      .def_readonly("beta1", &UpdateSettings::beta1)
      .def_readonly("beta2", &UpdateSettings::beta2)
      .def_readonly("epsilon", &UpdateSettings::epsilon)
      .def_readonly("dampening", &UpdateSettings::dampening)
      .def_readonly("decoupled_decay", &UpdateSettings::decoupled_decay)
      .def_readonly("amsgrad", &UpdateSettings::amsgrad)
      .def_readonly("nesterov", &UpdateSettings::nesterov)
      .def_readonly("maximize", &UpdateSettings::maximize)
      .def_static("adam",
                  [](double rate, double decay, double beta1, double beta2, double epsilon,
                     bool decoupled, bool amsgrad, bool maximize) {
                    return UpdateSettings{Rule::adam, rate,      decay,   beta1, beta2,   epsilon,
                                          0,          decoupled, amsgrad, false, maximize};
                  })
      .def_static("sgd", [](double rate, double decay, double momentum, double dampening,
                            bool nesterov, bool maximize) {
        return UpdateSettings{Rule::sgd, rate,  decay, momentum, 0,       0,
                              dampening, false, false, nesterov, maximize};
      });

  py::class_<ParameterSpec>(module, "ParameterSpec")
      .def(
          py::init<at::Tensor, std::vector<std::int64_t>, int, std::optional<at::Tensor>, double>())
      .def_readonly("norm_weight", &ParameterSpec::norm_weight)
      .def_property_readonly("is_local", [](const ParameterSpec& s) { return !s.placeholder; });

  py::enum_<Slot>(module, "Slot")
      .value("master", Slot::master)
      .value("momentum_buffer", Slot::first_moment)
      .value("exp_avg", Slot::first_moment)
      .value("exp_avg_sq", Slot::second_moment)
      .value("max_exp_avg_sq", Slot::largest_second_moment);

  py::class_<StepGuard>(module, "StepGuard")
      .def(py::init())
      .def("record", &StepGuard::record)
      .def_readwrite("scale_is_dynamic", &StepGuard::scale_is_dynamic)
      .def_readwrite("least_scale", &StepGuard::least_scale)
      .def_readwrite("growth_interval", &StepGuard::growth_interval)
      .def_readwrite("hysteresis", &StepGuard::hysteresis)
      .def_readwrite("hysteresis_is_consecutive", &StepGuard::hysteresis_is_consecutive)
      .def_readwrite("overflows", &StepGuard::overflows)
      .def_readwrite("loss_scale", &StepGuard::loss_scale)
      .def_readwrite("skipped", &StepGuard::skipped)
      .def_readwrite("skipped_in_a_row", &StepGuard::skipped_in_a_row)
      .def_readwrite("good_in_a_row", &StepGuard::good_in_a_row);

  py::class_<training::StepResult>(module, "StepResult")
      .def_readonly("norm", &training::StepResult::norm)
      .def_readonly("clip_factor", &training::StepResult::clip_factor)
      .def_readonly("skipped", &training::StepResult::skipped);

  define_routes(module);
}

}  // namespace shoal::torch_binding
