#include "host/verbs.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>

#include "base/settings.h"
#include "host/system_files.h"

namespace shoal::host {
namespace {

namespace fs = std::filesystem;

// Where the dynamic loader looks, in its order, and then where conda's UCX does.
std::vector<fs::path> library_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  const auto add = [&](const fs::path& folder) {
    if (folder.is_absolute()) folders.push_back(root / folder.relative_path());
  };
  std::istringstream search_path(environment_value("LD_LIBRARY_PATH").value_or(""));
  for (std::string folder; std::getline(search_path, folder, ':');) add(folder);
  const fs::path configs = root / "etc/ld.so.conf.d";
  for (const std::string& name : names_in(configs)) {
    std::ifstream config(configs / name);
    for (std::string folder; std::getline(config, folder);) add(folder);
  }
  add("/usr/lib64");
  add("/usr/lib");
  if (const auto prefix = environment_value("CONDA_PREFIX")) add(*prefix + "/lib");
  return folders;
}

// Their files are named like libmlx5-rdmav34.so.
std::vector<std::string> providers_beside(const fs::path& library) {
  std::vector<std::string> providers;
  for (const fs::path& folder : {library.parent_path() / "libibverbs", library.parent_path()}) {
    for (const std::string& name : names_in(folder)) {
      const std::size_t end = name.find("-rdmav");
      if (name.starts_with("lib") && end != std::string::npos) {
        providers.push_back(name.substr(3, end - 3));
      }
    }
  }
  return providers;
}

std::string release_of(const fs::path& library, const fs::path& root) {
  // ofed_info is a script that holds its answers.
  std::ifstream script(root / "usr/bin/ofed_info");
  for (std::string word; script >> word;) {
    for (const char* prefix : {"MLNX_OFED_LINUX-", "OFED-"}) {
      const std::size_t start = word.find(prefix);
      if (start != std::string::npos)
        return word.substr(start, word.find_first_of(":\"';", start) - start);
    }
  }
  // rdma-core 44.0 installs libibverbs.so.1.14.44.0.
  std::error_code ignored;
  const std::string name = fs::canonical(library, ignored).filename();
  const std::size_t dot = name.find('.', std::string_view("libibverbs.so.1.").size());
  if (dot == std::string::npos || name.find('.', dot + 1) == std::string::npos) return "";
  return "rdma-core " + name.substr(dot + 1);
}

}  // namespace

bool Verbs::has_provider_for(std::string_view kernel_driver) const {
  static const std::map<std::string_view, std::string_view> provider_of = {
      {"bnxt_en", "bnxt_re"}, {"efa", "efa"},        {"erdma", "erdma"}, {"hfi1", "hfi1verbs"},
      {"ice", "irdma"},       {"mlx4_core", "mlx4"}, {"qede", "qedr"},   {"mlx5_core", "mlx5"}};
  const auto known = provider_of.find(kernel_driver);
  if (known == provider_of.end()) return !providers.empty();
  return std::ranges::contains(providers, known->second);
}

Verbs find_verbs(const fs::path& root) {
  for (const fs::path& folder : library_folders(root)) {
    const fs::path library = folder / "libibverbs.so.1";
    if (std::error_code ignored; fs::exists(library, ignored)) {
      return {library, release_of(library, root), providers_beside(library)};
    }
  }
  return {};
}

}  // namespace shoal::host
