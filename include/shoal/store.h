#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace shoal {

/// Where ranks find each other: a key-value table that all of them can reach. It is used only
/// while a group forms. Groups that form at the same time need separate stores; values left by an
/// earlier group do no harm.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;

  /// The key's value if it has one. Does not wait for it.
  virtual std::optional<std::string> find(const std::string& key) = 0;

  /// The name or address of the machine that keeps the table, if it is on the network. Traffic
  /// between nodes prefers the interface that leads there.
  virtual std::optional<std::string> host() { return std::nullopt; }
};

/// A store in a folder, which is made if it is missing. Only the owner can read its files.
class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path folder);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> find(const std::string& key) override;

 private:
  std::filesystem::path folder_;
};

}  // namespace shoal
