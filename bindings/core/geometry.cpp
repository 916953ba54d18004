// shoal._core.geometry: the parts of tensors that ranks hold, for checkpoints and for inference.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "inference/api.h"
#include "training/api.h"

namespace py = pybind11;

namespace shoal::geometry_binding {
namespace {

using training::Dims;
using training::Region;

// To Python, a region is its offset and its shape.
using RegionPair = std::pair<Dims, Dims>;

Region region_of(RegionPair pair) {
  return {std::move(pair.first), std::move(pair.second)};
}

void define_regions(py::module_& module) {
  module.def("dense_strides", training::dense_strides);
  module.def("overlap", [](RegionPair one, RegionPair other) {
    const auto both = overlap_of(region_of(std::move(one)), region_of(std::move(other)));
    return both ? std::optional(RegionPair(both->offset, both->shape)) : std::nullopt;
  });
  module.def("cut_range", [](const Dims& shape, const Dims& dim_order, std::int64_t first,
                             std::int64_t count) {
    py::list cuts;
    for (const auto& [start, region] : training::cut_range(shape, dim_order, first, count)) {
      cuts.append(py::make_tuple(start, region.offset, region.shape));
    }
    return cuts;
  });
  module.def("tile", [](const Dims& shape, std::vector<RegionPair> pairs) {
    std::vector<Region> regions;
    regions.reserve(pairs.size());
    for (RegionPair& pair : pairs) regions.push_back(region_of(std::move(pair)));
    return training::tile(shape, regions);
  });
}

void define_shares(py::module_& module) {
  using inference::HeadShare;
  using inference::Share;
  py::class_<Share>(module, "Share")
      .def_readonly("first", &Share::first)
      .def_readonly("end", &Share::end)
      .def_readonly("is_spare", &Share::is_spare);
  py::class_<HeadShare>(module, "HeadShare")
      .def_readonly("queries", &HeadShare::queries)
      .def_readonly("key_values", &HeadShare::key_values)
      .def_readonly("users", &HeadShare::users)
      .def_readonly("group_size", &HeadShare::group_size)
      .def_readonly("copies", &HeadShare::copies);
  module.def("feature_starts", inference::feature_starts)
      .def("share_of_features", inference::share_of_features)
      .def("share_of_heads", inference::share_of_heads);
}

}  // namespace
}  // namespace shoal::geometry_binding

namespace shoal::core_binding {

void define_geometry(py::module_& core) {
  py::module_ module = core.def_submodule("geometry");
  geometry_binding::define_regions(module);
  geometry_binding::define_shares(module);
}

}  // namespace shoal::core_binding
