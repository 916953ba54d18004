// Inference's part of shoal._torch. Python passes contiguous CPU tensors of the types named here.

#include <ATen/ops/empty.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/backend.h"
#include "errors.h"
#include "inference/api.h"
#include "tensors.h"
#include "threads.h"

namespace py = pybind11;

namespace shoal::torch_binding {
namespace {

using inference::Executor;
using inference::Linear;
using MaybeTensor = std::optional<at::Tensor>;

template <class Body>
auto infer(const Body& body) {
  const py::gil_scoped_release released;
  return translating_errors(body);
}

template <class T>
std::span<const T> span_of(const MaybeTensor& tensor) {
  if (!tensor) return {};
  TORCH_CHECK_VALUE(tensor->is_cpu() && tensor->is_contiguous(), "shoal: expected a CPU tensor");
  return {tensor->const_data_ptr<T>(), static_cast<std::size_t>(tensor->numel())};
}

std::vector<float> floats_of(const MaybeTensor& tensor) {
  const std::span<const float> values = span_of<float>(tensor);
  return {values.begin(), values.end()};
}

at::Tensor empty_floats(at::IntArrayRef leading, std::size_t width,
                        at::ScalarType type = at::kFloat) {
  std::vector<std::int64_t> sizes = leading.vec();
  sizes.push_back(static_cast<std::int64_t>(width));
  return at::empty(sizes, at::TensorOptions(type).device(at::kCPU));
}

std::shared_ptr<Executor> make_executor(
    const std::optional<c10::intrusive_ptr<c10d::ProcessGroup>>& group) {
  const c10::intrusive_ptr<c10d::Backend> backend =
      group ? (*group)->getBackend(c10::kCPU) : nullptr;
  Communicator* comm = backend ? &dynamic_cast<Backend&>(*backend).communicator() : nullptr;
  // The deleter keeps the backend alive.
  return {new Executor(comm, on_torch_threads, check_python_interrupt),
          [backend](Executor* executor) { delete executor; }};
}

inference::Matrix pack_weights(Executor& executor, const at::Tensor& weights,
                               kernels::WeightType type) {
  const at::ScalarType stored = weights.scalar_type();
  TORCH_CHECK_VALUE(weights.is_cpu() && weights.dim() == 2, "shoal: expected a CPU matrix");
  TORCH_CHECK_VALUE(stored == at::kFloat || stored == at::kHalf || stored == at::kBFloat16,
                    "shoal: weights cannot be ", stored);
  const kernels::StridedFloats source{
      static_cast<const std::byte*>(weights.const_data_ptr()),
      stored == at::kFloat ? DataType::float32
                           : (stored == at::kHalf ? DataType::float16 : DataType::bfloat16),
      static_cast<std::size_t>(weights.stride(0)), static_cast<std::size_t>(weights.stride(1))};
  return infer([&] { return executor.pack(source, weights.size(0), weights.size(1), type); });
}

at::Tensor apply_linear(Executor& executor, const Linear& linear, const at::Tensor& input,
                        at::ScalarType type) {
  TORCH_CHECK_VALUE(input.is_cpu(), "shoal: a layer on the CPU got a tensor on ", input.device());
  const std::size_t columns = linear.matrix.columns;
  TORCH_CHECK_VALUE(input.dim() > 0 && static_cast<std::size_t>(input.size(-1)) == columns,
                    "shoal: a layer with ", columns, " inputs on this rank got ", input.sizes());
  const auto usable = [](at::ScalarType given) {
    return given == at::kBFloat16 || given == at::kHalf ? given : at::kFloat;
  };
  const at::Tensor values = packed(input.to(usable(input.scalar_type())).resolve_neg());
  const at::Tensor output =
      empty_floats(input.sizes().slice(0, input.dim() - 1), linear.outputs(), usable(type));
  const Input in = array_of(values, false);
  const Output out = array_of(output, true);
  infer([&] {
    executor.work([&](inference::ThreadTeam& team) { executor.apply(team, linear, in, out); });
  });
  return output.to(type);
}

at::Tensor look_up_ids(Executor& executor, const Linear& table, const at::Tensor& ids) {
  at::Tensor output = empty_floats(ids.sizes(), table.matrix.columns);
  infer([&] {
    executor.work([&](inference::ThreadTeam& team) {
      executor.look_up(team, table, span_of<std::int64_t>(ids), output.data_ptr<float>());
    });
  });
  return output;
}

at::Tensor run_decoder(inference::Decoder& decoder, inference::Cache& cache, const at::Tensor& ids,
                       const MaybeTensor& positions, const MaybeTensor& mask,
                       const MaybeTensor& frequencies, float rotary_scale, std::int64_t kept) {
  const inference::Step step{static_cast<std::size_t>(ids.size(0)), span_of<std::int64_t>(ids),
                             span_of<std::int64_t>(positions),      span_of<std::uint8_t>(mask),
                             span_of<float>(frequencies),           rotary_scale,
                             static_cast<std::size_t>(kept)};
  at::Tensor logits = empty_floats({ids.size(0), kept}, decoder.vocabulary());
  infer([&] { decoder.run(step, cache, logits.data_ptr<float>()); });
  return logits;
}

void define_model_parts(py::module_& module) {
  using inference::Layer;
  using inference::Model;
  using inference::Norm;
  using kernels::Activation;
  using kernels::WeightType;
  using py::literals::operator""_a;

  py::enum_<WeightType>(module, "WeightType")
      .value("float32", WeightType::float32)
      .value("bfloat16", WeightType::bfloat16)
      .value("float16", WeightType::float16)
      .value("float8", WeightType::float8)
      .value("int8", WeightType::int8);
  py::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu);
  py::enum_<Linear::Join>(module, "Join")
      .value("none", Linear::Join::none)
      .value("sum", Linear::Join::sum)
      .value("gather", Linear::Join::gather);

  py::class_<inference::Matrix>(module, "Matrix")
      .def_property_readonly("bytes", [](const inference::Matrix& self) { return self.bytes(); });
  py::class_<Linear>(module, "Linear")
      .def(py::init([](inference::Matrix matrix, const MaybeTensor& bias, Linear::Join join,
                       std::vector<std::size_t> starts) {
        TORCH_CHECK_VALUE(!bias || static_cast<std::size_t>(bias->numel()) == matrix.rows,
                          "shoal: a bias does not fit its weights");
        return Linear{std::move(matrix), floats_of(bias), join, std::move(starts)};
      }))
      .def_readonly("matrix", &Linear::matrix);
  py::class_<Norm>(module, "Norm")
      .def(py::init([](const MaybeTensor& weight, const MaybeTensor& bias, float epsilon) {
        return Norm{floats_of(weight), floats_of(bias), epsilon};
      }));
  py::class_<Layer>(module, "Layer")
      .def(py::init<Norm, std::vector<Linear>, Norm, Norm, bool, float, std::size_t, Linear, Norm,
                    std::vector<Linear>, Activation, Linear>(),
           "attention_norm"_a, "projections"_a, "query_norm"_a, "key_norm"_a, "rotates"_a,
           "scale"_a, "window"_a, "attention_output"_a, "mlp_norm"_a, "expansions"_a,
           "activation"_a, "mlp_output"_a);
  py::class_<Model>(module, "Model")
      .def(py::init([](Linear embedding, const MaybeTensor& positions, std::vector<Layer> layers,
                       Norm final_norm, Linear head, std::size_t head_size,
                       std::vector<std::size_t> group_sizes, WeightType cache_type) {
             return Model{std::move(embedding),   floats_of(positions),
                          std::move(layers),      std::move(final_norm),
                          std::move(head),        head_size,
                          std::move(group_sizes), cache_type};
           }),
           "embedding"_a, "positions"_a, "layers"_a, "final_norm"_a, "head"_a, "head_size"_a,
           "group_sizes"_a, "cache_type"_a);
}

}  // namespace

void define_inference(py::module_& parent) {
  using inference::Cache;
  using inference::Decoder;

  py::module_ module = parent.def_submodule("inference");
  define_model_parts(module);

  py::class_<Executor, std::shared_ptr<Executor>>(module, "Executor")
      .def(py::init(&make_executor))
      .def("pack", pack_weights)
      .def("apply", apply_linear)
      .def("look_up", look_up_ids)
      .def("share", [](Executor& executor, std::uint64_t value) {
        return infer([&] { return executor.share(value); });
      });

  py::class_<Cache>(module, "Cache")
      .def("__deepcopy__", [](const Cache& cache, const py::object&) { return Cache(cache); })
      .def_property_readonly("length", &Cache::length)
      .def_property_readonly("sequences", &Cache::sequences)
      .def("shorten", &Cache::shorten)
      .def("select", [](Cache& cache, const std::vector<std::int64_t>& chosen) {
        infer([&] { cache.select(chosen); });
      });

  py::class_<Decoder>(module, "Decoder")
      .def(py::init([](std::shared_ptr<Executor> executor, const inference::Model& model) {
        return infer([&] { return std::make_unique<Decoder>(std::move(executor), model); });
      }))
      .def("new_cache",
           [](const Decoder& decoder) { return std::make_unique<Cache>(decoder.cache_shape()); })
      .def("run", run_decoder);
}

}  // namespace shoal::torch_binding
