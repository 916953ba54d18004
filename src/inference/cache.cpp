#include "inference/cache.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "inference/memory.h"

namespace shoal::inference {

using kernels::PackedMatrix;

Cache::Cache(const Cache& other) : shape_(other.shape_), length_(other.length_) {
  for (const Sequence& sequence : other.sequences_) {
    copy(sequence, sequences_.emplace_back(make(sequence.capacity)));
  }
}

void Cache::reserve(std::size_t sequences, std::size_t length) {
  if (length_ == 0) {
    sequences_.assign(sequences, {});
  } else if (sequences != sequences_.size()) {
    fail(ErrorKind::invalid_argument, "the cache holds {} sequences, but the batch has {}",
         sequences_.size(), sequences);
  }
  for (Sequence& sequence : sequences_) {
    if (length <= sequence.capacity) continue;
    Sequence larger = make(round_up(length + length / 2 + 64, kernels::strip_rows));
    copy(sequence, larger);
    sequence = std::move(larger);
  }
}

Cache::Head Cache::head(std::size_t sequence, std::size_t layer, std::size_t index) const {
  return head_in(sequences_[sequence], layer * shape_.heads + index);
}

void Cache::shorten(std::size_t positions) {
  length_ -= std::min(positions, length_);
}

void Cache::select(std::span<const std::int64_t> chosen) {
  if (length_ == 0) return;
  std::vector<bool> is_wanted(sequences_.size());
  for (const std::int64_t index : chosen) {
    if (static_cast<std::size_t>(index) >= sequences_.size()) {
      fail(ErrorKind::invalid_argument, "the cache has no sequence {}: it holds {}", index,
           sequences_.size());
    }
    is_wanted[index] = true;
  }
  // A sequence that is chosen again is copied over one that is dropped.
  std::vector<Sequence> spare;
  for (std::size_t index = 0; index < sequences_.size(); ++index) {
    if (!is_wanted[index]) spare.push_back(sequences_[index]);
  }
  std::vector<Sequence> selected;
  for (const std::int64_t index : chosen) {
    if (is_wanted[index]) {
      is_wanted[index] = false;
      selected.push_back(sequences_[index]);
      continue;
    }
    if (spare.empty()) spare.push_back(make(sequences_[index].capacity));
    copy(sequences_[index], selected.emplace_back(std::move(spare.back())));
    spare.pop_back();
  }
  sequences_ = std::move(selected);
}

Cache::Head Cache::head_in(const Sequence& sequence, std::size_t index) const {
  Head head{{nullptr, shape_.type, sequence.capacity, shape_.head_size},
            {nullptr, shape_.type, shape_.head_size, sequence.capacity}};
  head.keys.data = sequence.memory.get() + 2 * index * head.keys.bytes();
  head.values.data = head.keys.data + head.keys.bytes();
  return head;
}

Cache::Sequence Cache::make(std::size_t capacity) const {
  const PackedMatrix keys(nullptr, shape_.type, capacity, shape_.head_size);
  return {allocate(2 * shape_.layers * shape_.heads * keys.bytes()), capacity};
}

void Cache::copy(const Sequence& from, const Sequence& to) const {
  if (length_ == 0) return;
  const std::size_t blocks = divide_up(length_, kernels::block_columns);
  for (std::size_t index = 0; index < shape_.layers * shape_.heads; ++index) {
    const Head source = head_in(from, index);
    const Head target = head_in(to, index);
    std::memcpy(target.keys.data, source.keys.data, source.keys.rows_between(0, length_).bytes());
    for (std::size_t strip = 0; strip < source.values.strips(); ++strip) {
      std::memcpy(target.values.block(strip, 0), source.values.block(strip, 0),
                  blocks * kernels::block_bytes(shape_.type));
    }
  }
}

}  // namespace shoal::inference
