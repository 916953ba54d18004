#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "shoal/error.h"
#include "shoal/store.h"

namespace shoal {

// The out-of-band all-gather through which the ranks of a group talk while it forms.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  // Every rank's `mine`, by rank.
  virtual std::vector<std::string> share(const std::string& mine) = 0;

  // For the meeting of one node's ranks, the lowest of which is `leader`.
  virtual Store& store_for_node(int leader) = 0;

  // Throws if another rank has given up.
  virtual void check_for_errors() {}
};

// Several strings as one, and back.
std::string pack(const std::vector<std::string>& items);
// These throw an Error if the value is damaged, as it is if it has fewer than `least` items.
std::vector<std::string> unpack(std::string_view packed, std::size_t least = 0);
int unpack_number(std::string_view digits, int most);
ErrorKind unpack_error_kind(std::string_view digits);
[[noreturn]] void fail_as_damaged();

}  // namespace shoal
