// The optimizer's part of shoal._torch.

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"
#include "errors.h"
#include "kernels/api.h"
#include "optim/allocator.h"
#include "optim/device_shards.h"
#include "optim/group_exchange.h"
#include "optim/offloaded_shards.h"
#include "optim/optimizer.h"
#include "optim/replicated_shards.h"
#include "tensors.h"
#include "threads.h"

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

template <class Result, class... Arguments>
auto natively(Result (TorchOptimizer::*method)(Arguments...)) {
  return [method](TorchOptimizer& self, Arguments... arguments) {
    return call_natively([&] { return (self.*method)(std::forward<Arguments>(arguments)...); });
  };
}

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

Backend* shoal_backend_of(const Group& group) {
  return dynamic_cast<Backend*>(group->getBackend(c10::kCPU).get());
}

// The ranks that train together. With no group this rank is alone, and a group of another backend
// must be the optimizer's own.
struct Ranks {
  [[nodiscard]] training::Groups make_groups() const {
    if (!group) return {training::solo_exchange()};
    if (Backend* backend = shoal_backend_of(*group))
      return training::groups_from(backend->communicator());
    GroupOptions options;
    options.name = "optimizer";
    options.timeout = timeout;
    options.check_interrupt = check_python_interrupt;
    options.on_deadlock = run_python_signal_handlers;
    return training::groups_around(exchange_over(*group), std::move(options));
  }

  std::optional<Group> group;
  std::chrono::milliseconds timeout;
};

std::shared_ptr<TorchOptimizer> make_optimizer(const Ranks& ranks, c10::Device device,
                                               MakeWrapper make_wrapper,
                                               const training::Optimizer::MakeShards& make_shards) {
  // Its threads may need the GIL to finish. A forked child does not have them, and lets it be.
  const auto destroy = [depth = fork_depth()](TorchOptimizer* optimizer) {
    if (depth == fork_depth()) without_gil([&] { delete optimizer; });
  };
  return call_natively([&]() -> std::shared_ptr<TorchOptimizer> {
    return {new TorchOptimizer(ranks.make_groups(), make_shards, device, std::move(make_wrapper)),
            destroy};
  });
}

// Python gets each piece as a tuple, with its settings in place of their number.
DeviceRule rule_in_python(std::function<void(py::list, at::Tensor, at::Tensor)> update) {
  return [update = std::move(update)](std::span<const DevicePiece> pieces,
                                      std::span<const kernels::UpdateSettings> settings,
                                      const at::Tensor& factor, const at::Tensor& skip) {
    const py::gil_scoped_acquire gil;
    const py::list of_groups = py::cast(std::vector(std::from_range, settings));
    py::list rows;
    for (const auto& [group, step, parameter, first, weights, gradient, state] : pieces) {
      rows.append(py::make_tuple(of_groups[group], step, parameter, first, weights, gradient,
                                 state[0], state[1], state[2], state[3]));
    }
    update(rows, factor, skip);
  };
}

void define_makers(py::module_& module) {
  using training::Exchange;
  using training::Plan;
  using ShardsPointer = std::unique_ptr<training::Shards>;

  py::class_<Ranks>(module, "OptimizerRanks")
      .def(py::init<std::optional<Group>, std::chrono::milliseconds>());
  module.def("has_shoal_backend", [](const Group& group) { return !!shoal_backend_of(group); });
  module.def("host_optimizer", [](const Ranks& ranks, MakeWrapper make_wrapper, bool share_weights,
                                  WireFormat wire, bool pack_moments,
                                  std::optional<c10::Device> offloaded_from) {
    const training::HostOptions options{parallel_for, share_weights, wire, pack_moments};
    return make_optimizer(ranks, offloaded_from.value_or(c10::kCPU), std::move(make_wrapper),
                          [&](Exchange& exchange, const Plan& plan) -> ShardsPointer {
                            if (!offloaded_from)
                              return std::make_unique<HostTensors>(exchange, plan, options);
                            return std::make_unique<OffloadedShards>(exchange, plan, options,
                                                                     *offloaded_from);
                          });
  });
  module.def("device_optimizer", [](const Ranks& ranks, MakeWrapper make_wrapper,
                                    c10::Device device, const std::optional<Group>& devices,
                                    std::function<void(py::list, at::Tensor, at::Tensor)> update,
                                    std::uintptr_t measure_address, bool pack_moments) {
    const DeviceOptions options{device, devices.value_or(Group()),
                                rule_in_python(std::move(update)),
                                reinterpret_cast<MeasureKernel>(measure_address), pack_moments};
    return make_optimizer(ranks, device, std::move(make_wrapper), [&](Exchange&, const Plan& plan) {
      return std::make_unique<DeviceShards>(plan, options);
    });
  });
  py::class_<ForeignRule>(module, "ForeignRule")
      .def(py::init<decltype(ForeignRule::weights), decltype(ForeignRule::squares),
                    decltype(ForeignRule::update)>());
  module.def("replicated_optimizer", [](const Ranks& ranks, const ForeignRule& rule) {
    return make_optimizer(ranks, c10::kCPU, {}, [&](Exchange& exchange, const Plan& plan) {
      return std::make_unique<ReplicatedShards>(exchange, plan, rule);
    });
  });
}

py::list gather_bytes(training::Exchange& exchange, const std::string& mine) {
  py::list all;
  for (const std::string& text : call_natively([&] { return gather_texts(exchange, mine); })) {
    all.append(py::bytes(text));
  }
  return all;
}

void define_methods(py::module_& module) {
  using training::Progress;
  using training::Slot;
  using Self = TorchOptimizer;

  py::class_<Self, std::shared_ptr<Self>>(module, "Optimizer")
      .def("add", natively(&Self::add))
      .def("set_local", natively(&Self::set_local))
      .def("step", natively(&Self::step))
      .def("begin_checkpoint", natively(&Self::begin_checkpoint))
      .def("end_checkpoint", natively(&Self::end_checkpoint))
      .def("agree_on_state", natively(&Self::agree_on_state))
      .def("read_state", natively(&Self::read_state))
      .def("weights_piece", &Self::weights_piece)
      .def("state_piece",
           [](Self& self, int index, Slot slot, bool is_needed) {
             return call_natively(
                 [&] { return self.tensors().state_piece(index, slot, is_needed); });
           })
      .def("pack_moment",
           [](Self& self, int index, Slot slot, const at::Tensor& flat) {
             call_natively([&] { self.tensors().pack_moment(index, slot, array_of(flat, false)); });
           })
      .def("piece",
           [](Self& self, int index) {
             const training::Range piece = self.core().plan().parameters().at(index).piece;
             return std::pair(piece.first, piece.last);
           })
      .def("take_outcome",
           [](Self& self) { return call_natively([&] { return self.core().take_outcome(); }); })
      .def("next_loss_scale", [](Self& self) { return self.tensors().next_loss_scale(); })
      .def("progress",
           [](Self& self, int index) {
             const Progress& progress = self.core().progress.at(index);
             return std::pair(progress.steps, progress.has_moments);
           })
      .def("set_progress",
           [](Self& self, int index, std::int64_t steps, bool has_moments) {
             self.core().progress.at(index) = {steps, has_moments};
           })
      .def("set_sync",
           [](Self& self, GradientLink::Sync sync) {
             return call_natively([&] { return self.link().set_sync(sync); });
           })
      .def("watch_backward",
           [](Self& self) {
             call_natively([&] {
               const auto lock = self.link().enter();
               self.link().watch_backward();
             });
           })
      .def("renew_hooks", [](Self& self) { call_natively([&] { self.link().renew_hooks(); }); })
      .def("call_after_backward",
           [](Self& self, std::function<void()> call) {
             self.link().after_backward = std::move(call);
           })
      .def("meet_to_share_buffers",
           [](Self& self) {
             return call_natively([&] {
               const auto lock = self.link().enter();
               return self.core().reducer().meet_to_share_buffers();
             });
           })
      // These two are for right after a step, add() or that meeting, when the groups are idle.
      .def("all_gather",
           [](Self& self, const std::string& mine) {
             return gather_bytes(self.core().groups().meeting_place(), mine);
           })
      .def("broadcast",
           [](Self& self, const at::Tensor& bytes) {
             call_natively([&] { self.core().groups().data->broadcast(array_of(bytes, true)); });
           })
      .def("all_gather_for_checkpoint",
           [](Self& self, const std::string& mine) {
             return gather_bytes(*self.core().groups().control, mine);
           })
      .def_property_readonly("has_checkpoint_group",
                             [](Self& self) { return !!self.core().groups().control; })
      .def_property_readonly("is_late", [](Self& self) { return self.core().shards().is_late(); })
      .def_property_readonly("shares_weights",
                             [](Self& self) {
                               const auto* on_host = dynamic_cast<HostTensors*>(&self.tensors());
                               return on_host != nullptr && on_host->weights_are_shared();
                             })
      .def_property_readonly("guard", [](Self& self) { return &self.core().guard; });
}

// Calls `linked(link, index)`, or `loose(values)` for a gradient that its parameter has left
// behind.
auto on_gradient(const at::Tensor& placeholder, const auto& linked, const auto& loose) {
  return call_natively([&] {
    const auto cell = cell_of(placeholder);
    const auto link = cell->link.lock();
    return link ? linked(*link, cell->index) : loose(values_of(*cell));
  });
}

void define_placeholders(py::module_& parent) {
  using Tensor = const at::Tensor&;
  py::module_ module = parent.def_submodule("placeholder");
  module.def("values",
             [](Tensor self) { return call_natively([&] { return values_of(*cell_of(self)); }); });
  module.def("make_alias", [](Tensor alias, Tensor self) {
    alias.unsafeGetTensorImpl()->set_storage_keep_dtype(self.storage());
  });
  module.def("is_alias", [](Tensor one, Tensor other) { return cell_of(one) == cell_of(other); });
  module.def("mark_edited", [](Tensor self, bool may_differ) {
    cell_of(self)->is_edited = true;
    cell_of(self)->may_differ |= may_differ;
  });
  module.def("replace", [](Tensor self, Tensor values) {
    const auto cell = cell_of(self);
    cell->values = values;
    cell->is_edited = cell->may_differ = true;
    const at::Tensor parameter(cell->parameter.lock());
    const bool is_like = values.dtype() == self.dtype() && values.device() == self.device() &&
                         values.sizes() == self.sizes();
    if (!is_like && parameter.defined() && cell_of(parameter.mutable_grad()) == cell)
      parameter.mutable_grad() = values;
  });
  module.def("norm", [](Tensor self, double order) {
    return on_gradient(
        self, [&](GradientLink& link, int index) { return link.norm(index, order); },
        [](Tensor) { return at::Tensor(); });
  });
  module.def("scale", [](Tensor self, Tensor factor, bool is_number) {
    on_gradient(
        self, [&](GradientLink& link, int index) { link.scale(index, factor, is_number); },
        [&](Tensor values) { values.mul_(factor); });
  });
  module.def("zero", [](Tensor self) {
    on_gradient(self, std::mem_fn(&GradientLink::zero), [](Tensor values) { values.zero_(); });
  });
  module.def("average", [](Tensor self) {
    on_gradient(self, std::mem_fn(&GradientLink::average), [](Tensor) {});
  });
}

}  // namespace

void define_optimizer(py::module_& module) {
  using kernels::Rule;
  using kernels::UpdateSettings;
  using training::Slot;
  using training::StepGuard;

  parameter_error = PyErr_NewException("shoal._torch.ParameterError", nullptr, nullptr);
  module.attr("ParameterError") = py::handle(parameter_error);
  module.def("moment_seeds", kernels::moment_seeds);
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("digest_of", [](const at::Tensor& tensor) {
    return call_natively([&] { return digest_of(tensor); });
  });
  module.def("storage_users",
             [](const at::Tensor& tensor) { return tensor.storage().use_count(); });
  module.def(
      "run_scaled_backward",
      [](const std::function<void()>& backward, double on_host, std::optional<at::Tensor> on_device,
         const std::vector<at::Tensor>& leaves, std::optional<at::Tensor> root) {
        run_scaled_backward(backward, {on_host, std::move(on_device).value_or(at::Tensor())},
                            leaves, std::move(root).value_or(at::Tensor()));
      });
  py::enum_<GradientLink::Sync>(module, "Sync")
      .value("always", GradientLink::Sync::always)
      .value("where_cheap", GradientLink::Sync::where_cheap)
      .value("no_sync", GradientLink::Sync::no_sync);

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
      .def(py::init<at::Tensor, std::vector<std::int64_t>, int, bool, double>());

  py::enum_<Slot>(module, "Slot")
      .value("master", Slot::master)
      .value("momentum_buffer", Slot::first_moment)
      .value("exp_avg", Slot::first_moment)
      .value("exp_avg_sq", Slot::second_moment)
      .value("max_exp_avg_sq", Slot::largest_second_moment);

  py::class_<StepGuard>(module, "StepGuard")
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

  py::class_<training::Outcome>(module, "Outcome")
      .def_readonly("norm", &training::Outcome::norm)
      .def_readonly("clip_factor", &training::Outcome::clip_factor)
      .def_readonly("skipped", &training::Outcome::skipped);

  define_makers(module);
  define_methods(module);
  define_placeholders(module);
}

}  // namespace shoal::torch_binding
