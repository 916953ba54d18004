#include <fcntl.h>

#include <fstream>
#include <iterator>

#include "base/descriptor.h"
#include "base/fail.h"
#include "shoal/store.h"

namespace shoal {

FileStore::FileStore(std::filesystem::path folder) : folder_(std::move(folder)) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  if (error) fail(ErrorKind::system, "cannot make {}: {}", folder_.string(), error.message());
}

// A reader sees the whole value or none, since the file gets its name by a rename.
void FileStore::set(const std::string& key, const std::string& value) {
  std::string draft = folder_ / "draft-XXXXXX";
  const Descriptor file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file || write(file.get(), value.data(), value.size()) != std::ssize(value) ||
      rename(draft.c_str(), (folder_ / key).c_str()) != 0) {
    fail_system("write to " + folder_.string());
  }
}

std::optional<std::string> FileStore::find(const std::string& key) {
  std::ifstream file(folder_ / key, std::ios::binary);
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

}  // namespace shoal
