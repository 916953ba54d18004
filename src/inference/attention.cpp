#include "inference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "inference/executor.h"

namespace shoal::inference {
namespace {

using kernels::block_columns;
using kernels::Inputs;

// A task has about this many queries, whose scores then stay in the processor's cache.
constexpr std::size_t task_queries = 24;
constexpr std::size_t shortest_part = 128;

// Products read ahead by themselves once they are under way.
void prefetch_start(const std::byte* matrix) {
  for (std::size_t at = 0; at < 4 * kib; at += cache_line) __builtin_prefetch(matrix + at);
}

Range seen_from(std::size_t index, std::size_t window) {
  return {window == 0 || index < window ? 0 : index + 1 - window, index + 1};
}

}  // namespace

Attention::Attention(std::span<const std::size_t> group_sizes, std::size_t head_size)
    : head_size_(head_size),
      run_length_(std::max<std::size_t>(task_queries / std::ranges::max(group_sizes), 1)) {
  for (const std::size_t size : group_sizes) group_starts_.push_back(group_starts_.back() + size);
}

void Attention::plan(const Call& call, std::size_t threads) {
  tasks_.clear();
  tokens_ = call.tokens.size();
  longest_ = most_queries_ = 0;
  for (std::size_t first = 0, last = 0; first < tokens_; first = last) {
    while (last < std::min(tokens_, first + run_length_) &&
           call.tokens[last].sequence == call.tokens[first].sequence) {
      ++last;
    }
    const std::size_t start = seen_from(call.tokens[first].index, call.window).first;
    longest_ =
        std::max(longest_, call.tokens[last - 1].index + 1 - round_down(start, block_columns));
    for (std::size_t group = 0; group + 1 < group_starts_.size(); ++group) {
      tasks_.push_back({{first, last}, group});
      const std::size_t size = group_starts_[group + 1] - group_starts_[group];
      most_queries_ = std::max(most_queries_, (last - first) * size);
    }
  }
  const bool is_even = tasks_.size() % threads == 0 || tasks_.size() >= 8 * threads;
  parts_ = is_even ? 1 : std::clamp<std::size_t>(longest_ / shortest_part, 1, threads);
}

void Attention::run(ThreadTeam& team, const Call& call) {
  plan(call, team.size());
  softmaxes_.resize(slot(parts_, 0, 0));
  outputs_ = outputs_memory_.hold(softmaxes_.size() * head_size_);
  // For a task's scores, and then as much again for the prepared inputs of its products.
  const std::size_t room = round_up(
      Inputs::bytes_for(most_queries_, std::max(longest_, head_size_) + block_columns), cache_line);
  auto* rooms = rooms_.hold<std::byte>(2 * room * team.size());
  room_bytes_ = room;

  std::atomic<std::size_t> next = team.size();
  team.run([&](std::size_t member) {
    for (std::size_t job = member; job < tasks_.size() * parts_;
         job = next.fetch_add(1, std::memory_order_relaxed)) {
      // Later tokens see more, so they go first.
      const Task& task = tasks_[tasks_.size() - 1 - job / parts_];
      perform(call, task, job % parts_, rooms + 2 * room * member);
    }
  });
}

void Attention::perform(const Call& call, const Task& task, std::size_t part, std::byte* room) {
  const Place first = call.tokens[task.tokens.first];
  const std::size_t base = round_down(seen_from(first.index, call.window).first, block_columns);
  const Range offsets =
      part_of(first.index + task.tokens.size() - base, block_columns, part, parts_);
  const Range span{base + offsets.first, base + offsets.last};

  const std::size_t first_head = group_starts_[task.group];
  const std::size_t group_size = group_starts_[task.group + 1] - first_head;
  const std::size_t queries = task.tokens.size() * group_size;
  const auto token_of = [&](std::size_t query) { return task.tokens.first + query / group_size; };
  const auto head_of = [&](std::size_t query) { return first_head + query % group_size; };
  const auto slot_of = [&](std::size_t query) {
    return slot(part, token_of(query), head_of(query));
  };
  if (span.size() == 0) {
    for (std::size_t query = 0; query < queries; ++query) {
      softmaxes_[slot_of(query)] = {std::numeric_limits<float>::lowest(), 0};
      std::fill_n(outputs_ + slot_of(query) * head_size_, head_size_, 0.0F);
    }
    return;
  }

  const Cache::Head head = call.cache.head(first.sequence, call.layer, task.group);
  prefetch_start(head.keys.block(span.first / kernels::strip_rows, 0));
  auto* scores = reinterpret_cast<float*>(room);
  const std::size_t width = round_up(span.size(), block_columns);
  const std::size_t stride = width + row_gap;
  Inputs inputs{room + room_bytes_, head.keys.type, queries, head_size_};
  for (std::size_t query = 0; query < queries; ++query) {
    kernels::prepare(inputs, query,
                     call.queries + token_of(query) * call.stride + head_of(query) * head_size_);
  }
  kernels::multiply(head.keys.rows_between(span.first, span.first + width), inputs, nullptr, scores,
                    stride);

  prefetch_start(head.values.block(0, span.first / block_columns));
  constexpr float hidden = -std::numeric_limits<float>::infinity();
  const std::uint8_t* mask =
      call.mask != nullptr ? call.mask + first.sequence * call.mask_stride + span.first : nullptr;
  inputs.columns = width;
  for (std::size_t query = 0; query < queries; ++query) {
    float* row = scores + query * stride;
    const Range seen = seen_from(call.tokens[token_of(query)].index, call.window);
    const auto offset = [&](std::size_t index) {
      return std::clamp(index, span.first, span.last) - span.first;
    };
    std::fill(row, row + offset(seen.first), hidden);
    std::fill(row + offset(seen.last), row + width, hidden);
    for (std::size_t at = 0, end = mask != nullptr ? span.size() : 0; at < end; ++at) {
      row[at] = mask[at] != 0 ? row[at] : hidden;
    }
    softmaxes_[slot_of(query)] = kernels::exponentiate({row, width}, call.scale);
    kernels::prepare(inputs, query, row);
  }

  float* outputs = scores;
  kernels::multiply(head.values.columns_between(span.first, span.first + width), inputs, nullptr,
                    outputs, head_size_);
  for (std::size_t query = 0; query < queries; ++query) {
    std::copy_n(outputs + query * head_size_, head_size_, outputs_ + slot_of(query) * head_size_);
  }
}

const float* Attention::result(std::size_t token) {
  for (std::size_t head = 0; head < heads(); ++head) {
    const std::span sum(outputs_ + slot(0, token, head) * head_size_, head_size_);
    kernels::Softmax whole = softmaxes_[slot(0, token, head)];
    for (std::size_t part = 1; part < parts_; ++part) {
      const kernels::Softmax next = softmaxes_[slot(part, token, head)];
      const float largest = std::max(whole.largest, next.largest);
      const float keep = std::exp(whole.largest - largest);
      const float factor = std::exp(next.largest - largest);
      kernels::blend(sum, keep, outputs_ + slot(part, token, head) * head_size_, factor);
      whole = {largest, whole.total * keep + next.total * factor};
    }
    // Padding may see nothing at all.
    kernels::blend(sum, whole.total == 0 ? 0 : 1 / whole.total, sum.data(), 0);
  }
  return outputs_ + slot(0, token, 0) * head_size_;
}

}  // namespace shoal::inference
