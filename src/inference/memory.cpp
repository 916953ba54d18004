#include "inference/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/mapping.h"
#include "base/numbers.h"
#include "host/huge_pages.h"

namespace shoal::inference {

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  using host::huge_page;
  const bool is_large = bytes >= huge_page / 2;
  const auto mapping =
      std::make_shared<Mapping>(Mapping::anonymous(is_large ? round_up(bytes, huge_page) : bytes));
  if (is_large) madvise(mapping->data(), mapping->size(), MADV_HUGEPAGE);
  return {mapping, mapping->data()};
}

std::shared_ptr<std::byte> Arena::take(std::size_t bytes) {
  constexpr std::size_t least_chunk = 256 * mib;
  if (used_ + bytes > size_) {
    chunk_ = allocate(std::max(bytes, least_chunk));
    size_ = std::max(bytes, least_chunk);
    used_ = 0;
  }
  std::byte* start = chunk_.get() + used_;
  used_ += round_up(bytes, cache_line);
  return {chunk_, start};
}

}  // namespace shoal::inference
