// torch.ops.shoal's casts. A tensor counts as the matrix whose rows are its last dimension. A
// block's side of 0 stands for all of that dimension.

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "host/api.h"
#include "kernels/api.h"
#include "tensors.h"
#include "threads.h"

namespace shoal::torch_binding {
namespace {

using kernels::ScaleRule;

void check_wide(at::ScalarType type) {
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
                   "shoal: float8 is cast from and to float32, bfloat16 and float16, not ", type);
}

void check_narrow(at::ScalarType type) {
  TORCH_CHECK_TYPE(c10::isFloat8Type(type) && type != at::kFloat8_e8m0fnu, "shoal: ", type,
                   " is not float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz");
}

void check_matrix(const at::Tensor& tensor, std::int64_t block_rows, std::int64_t block_columns) {
  TORCH_CHECK_VALUE((tensor.is_cpu() || tensor.is_meta()) && tensor.layout() == at::kStrided,
                    "shoal: float8 casts take dense CPU tensors, and got a ", tensor.layout(),
                    " tensor on ", tensor.device());
  TORCH_CHECK_VALUE(block_rows >= 0 && block_columns >= 0, "shoal: a block's side is negative");
}

ScaleRule rule_named(std::string_view name) {
  constexpr std::array<std::string_view, 4> names{"one", "amax", "power_of_two", "e8m0"};
  const auto* found = std::ranges::find(names, name);
  TORCH_CHECK_VALUE(found != names.end(), "shoal: there is no rule for scales called ", name);
  return static_cast<ScaleRule>(found - names.begin());
}

c10::SymDimVector scale_sizes(const at::Tensor& tensor, std::int64_t block_rows,
                              std::int64_t block_columns) {
  if (tensor.dim() == 0 || (block_rows == 0 && block_columns == 0)) return {};
  const auto blocks = [](const c10::SymInt& length, std::int64_t side) {
    return side == 0 ? c10::SymInt(1) : (length + (side - 1)) / side;
  };
  c10::SymDimVector sizes(tensor.sym_sizes().begin(), tensor.sym_sizes().end() - 1);
  if (block_rows != 1) sizes = {blocks(c10::multiply_integers(sizes), block_rows)};
  sizes.push_back(blocks(tensor.sym_sizes().back(), block_columns));
  return sizes;
}

kernels::Grid grid_of(const at::Tensor& tensor, std::size_t block_rows, std::size_t block_columns) {
  const std::size_t columns = tensor.dim() == 0 ? 1 : tensor.sizes().back();
  const std::size_t rows = columns == 0 ? 0 : tensor.numel() / columns;
  return {rows, columns, block_rows == 0 ? rows : block_rows,
          block_columns == 0 ? columns : block_columns};
}

at::Tensor new_result(const at::Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType type) {
  at::Tensor result = at::empty_symint(sizes, like.options().dtype(type));
  if (result.is_cpu()) host::prefer_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result;
}

// With `keep_codes`, returns the codes and scales. Otherwise, float32 values and no scales.
std::tuple<at::Tensor, at::Tensor> quantize_to(const at::Tensor& input, at::ScalarType type,
                                               std::int64_t block_rows, std::int64_t block_columns,
                                               std::string_view rule_name, bool keep_codes) {
  check_matrix(input, block_rows, block_columns);
  check_wide(input.scalar_type());
  check_narrow(type);
  const ScaleRule rule = rule_named(rule_name);
  at::Tensor result = new_result(input, input.sym_sizes(), keep_codes ? type : at::kFloat);
  at::Tensor scales;
  if (keep_codes) {
    scales = new_result(input, scale_sizes(input, block_rows, block_columns),
                        rule == ScaleRule::e8m0 ? at::kFloat8_e8m0fnu : at::kFloat);
  }
  if (!input.is_meta()) {
    kernels::quantize(grid_of(input, block_rows, block_columns), rule, data_type_for(type),
                      array_of(packed(input), false), array_of(result, true),
                      keep_codes ? array_of(scales, true) : Output(), parallel_for);
  }
  return {std::move(result), std::move(scales)};
}

std::tuple<at::Tensor, at::Tensor> float8_quantize(const at::Tensor& input, at::ScalarType type,
                                                   std::int64_t block_rows,
                                                   std::int64_t block_columns,
                                                   std::string_view rule) {
  return quantize_to(input, type, block_rows, block_columns, rule, true);
}

at::Tensor float8_round(const at::Tensor& input, at::ScalarType type, std::int64_t block_rows,
                        std::int64_t block_columns, std::string_view rule) {
  return std::get<0>(quantize_to(input, type, block_rows, block_columns, rule, false));
}

at::Tensor float8_dequantize(const at::Tensor& codes, const at::Tensor& scales,
                             std::int64_t block_rows, std::int64_t block_columns,
                             at::ScalarType type) {
  check_matrix(codes, block_rows, block_columns);
  check_narrow(codes.scalar_type());
  check_wide(type);
  TORCH_CHECK_TYPE(
      scales.scalar_type() == at::kFloat || scales.scalar_type() == at::kFloat8_e8m0fnu,
      "shoal: scales are float32 or float8_e8m0fnu, not ", scales.scalar_type());
  const c10::SymDimVector expected = scale_sizes(codes, block_rows, block_columns);
  TORCH_CHECK_VALUE(
      scales.sym_sizes() == c10::SymIntArrayRef(expected) && scales.device() == codes.device(),
      "shoal: these blocks need scales of shape ", c10::SymIntArrayRef(expected), " on ",
      codes.device(), ", not ", scales.sym_sizes(), " on ", scales.device());
  at::Tensor result = new_result(codes, codes.sym_sizes(), type);
  if (!codes.is_meta()) {
    kernels::dequantize(grid_of(codes, block_rows, block_columns), array_of(packed(codes), false),
                        array_of(scales.contiguous(), false), array_of(result, true), parallel_for);
  }
  return result;
}

}  // namespace

// Each function also serves meta tensors, which is how torch.compile traces it.
TORCH_LIBRARY_FRAGMENT(shoal, library) {
  const auto define = [&](const char* name, const char* schema, auto* function) {
    library.def((std::string(name) + schema).c_str(), {at::Tag::pt2_compliant_tag});
    library.impl(name, c10::DispatchKey::CompositeExplicitAutograd, function);
    library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  };
  define("float8_quantize",
         "(Tensor input, ScalarType dtype, int block_rows, int block_columns, str rule)"
         " -> (Tensor, Tensor)",
         float8_quantize);
  define("float8_round",
         "(Tensor input, ScalarType dtype, int block_rows, int block_columns, str rule) -> Tensor",
         float8_round);
  define("float8_dequantize",
         "(Tensor data, Tensor scale, int block_rows, int block_columns, ScalarType dtype)"
         " -> Tensor",
         float8_dequantize);
}

}  // namespace shoal::torch_binding
