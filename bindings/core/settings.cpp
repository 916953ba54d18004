// The SHOAL_* settings, which Python reads through the same table as C++.

#include "base/api.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

namespace shoal::core_binding {

void define_settings(pybind11::module_& module) {
  module.def("setting", read_setting).def("check_settings", check_settings);
  module.def("default_settings", [] {
    std::map<std::string, std::string> defaults;
    for (const KnownSetting& known : known_settings()) defaults[known.name] = known.otherwise;
    return defaults;
  });
}

}  // namespace shoal::core_binding
