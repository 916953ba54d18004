#include "inference/executor.h"

#include <algorithm>

#include "base/fail.h"
#include "kernels/transformer/token.h"

namespace shoal::inference {

using kernels::strip_rows;

constexpr std::size_t widened_tokens = 96;

Executor::Executor(Communicator* comm, Launcher launch, std::function<void()> check_interrupt)
    : comm_(comm), launch_(std::move(launch)), check_interrupt_(std::move(check_interrupt)) {}

Matrix Executor::pack(const kernels::StridedFloats& source, std::size_t rows, std::size_t columns,
                      kernels::WeightType type) {
  if (rows == 0 || columns == 0) fail(ErrorKind::invalid_argument, "the weights are empty");
  Matrix matrix{{nullptr, type, rows, columns}, nullptr};
  std::atomic<bool> is_finite = true;
  work([&](ThreadTeam& team) {
    matrix.memory = arena_.take(matrix.bytes());
    matrix.data = matrix.memory.get();
    team.run([&](std::size_t member) {
      const Range mine = part_of(rows, strip_rows, member, team.size());
      kernels::StridedFloats part = source;
      part.data += mine.first * source.row_stride * size_of(source.type);
      if (!kernels::pack(matrix.rows_between(mine.first, mine.last), part)) is_finite = false;
    });
  });
  if (!is_finite) {
    fail(ErrorKind::invalid_argument, "weights with NaN or infinity cannot be stored in 8 bits");
  }
  return matrix;
}

std::vector<std::uint64_t> Executor::share(std::uint64_t value) {
  if (comm_ == nullptr) return {value};
  std::vector<std::uint64_t> all(comm_->size());
  comm_->all_gather(std::span(&value, 1), all);
  return all;
}

void Executor::work(const std::function<void(ThreadTeam&)>& body) {
  const std::lock_guard lock(mutex_);
  ThreadTeam::assemble(launch_, body);
}

kernels::Inputs Executor::inputs_for(const Linear& linear, std::size_t tokens) {
  const std::size_t columns = linear.matrix.columns;
  return {inputs_.hold<std::byte>(kernels::Inputs::bytes_for(tokens, columns)), linear.matrix.type,
          tokens, columns};
}

void Executor::apply(ThreadTeam& team, const Linear& linear, const float* in, std::size_t tokens,
                     float* out) {
  // The logits of many tokens would take a gather a great deal of room.
  const std::size_t most = linear.join == Linear::Join::gather ? 60 : most_tokens;
  for (std::size_t first = 0; first < tokens; first += most) {
    const kernels::Inputs inputs = inputs_for(linear, std::min(most, tokens - first));
    team.for_tokens(inputs.tokens, [&](std::size_t token) {
      kernels::prepare(inputs, token, in + (first + token) * inputs.columns);
    });
    finish(team, linear, inputs, out + first * linear.outputs());
  }
}

void Executor::apply(ThreadTeam& team, const Linear& linear, Input in, Output out) {
  const std::size_t columns = linear.matrix.columns;
  const std::size_t outputs = linear.outputs();
  const std::size_t tokens = in.count / columns;
  if (linear.join == Linear::Join::none && tokens >= widened_tokens * team.size()) {
    return apply_by_tokens(team, linear, in, out);
  }
  if (in.type == DataType::float32 && out.type == DataType::float32) {
    return apply(team, linear, reinterpret_cast<const float*>(in.data), tokens,
                 reinterpret_cast<float*>(out.data));
  }
  const std::size_t most = linear.join == Linear::Join::gather ? 60 : widened_tokens;
  for (std::size_t first = 0; first < tokens; first += most) {
    const kernels::Inputs inputs = inputs_for(linear, std::min(most, tokens - first));
    float* wide = wide_.hold(inputs.tokens * std::max(columns, outputs));
    team.for_tokens(inputs.tokens, [&](std::size_t token) {
      const std::span row(wide + token * columns, columns);
      kernels::convert(in.slice((first + token) * columns, columns), row);
      kernels::prepare(inputs, token, row.data());
    });
    finish(team, linear, inputs, wide);
    // Each thread takes the outputs that it made, unless the ranks have joined theirs.
    team.run([&](std::size_t member) {
      const Range mine = part_of(outputs, strip_rows, member, team.size());
      for (std::size_t token = 0; token < inputs.tokens; ++token) {
        kernels::convert(std::span(wide + token * outputs + mine.first, mine.size()),
                         out.slice((first + token) * outputs + mine.first, mine.size()));
      }
    });
  }
}

// Each thread reads all the weights, which many tokens repay, and no data passes between threads.
void Executor::apply_by_tokens(ThreadTeam& team, const Linear& linear, Input in, Output out) {
  const std::size_t columns = linear.matrix.columns;
  const std::size_t rows = linear.matrix.rows;
  constexpr std::size_t slab_rows = 32 * strip_rows;
  constexpr std::size_t stride = slab_rows + row_gap;
  const std::size_t input_bytes =
      round_up(kernels::Inputs::bytes_for(widened_tokens, columns), cache_line);
  const std::size_t floats = std::max(columns, widened_tokens * stride);
  auto* all_inputs = inputs_.hold<std::byte>(team.size() * input_bytes);
  float* all_wide = wide_.hold(team.size() * floats);
  team.run([&](std::size_t member) {
    const Range mine = part_of(in.count / columns, 1, member, team.size());
    float* wide = all_wide + member * floats;
    for (std::size_t first = mine.first; first < mine.last; first += widened_tokens) {
      const kernels::Inputs inputs{all_inputs + member * input_bytes, linear.matrix.type,
                                   std::min(widened_tokens, mine.last - first), columns};
      for (std::size_t token = 0; token < inputs.tokens; ++token) {
        kernels::convert(in.slice((first + token) * columns, columns), std::span(wide, columns));
        kernels::prepare(inputs, token, wide);
      }
      if (out.type == DataType::float32) {
        multiply_rows(linear, {0, rows}, inputs, reinterpret_cast<float*>(out.data) + first * rows,
                      rows);
        continue;
      }
      for (std::size_t row = 0; row < rows; row += slab_rows) {
        const std::size_t count = std::min(slab_rows, rows - row);
        kernels::multiply(linear.matrix.rows_between(row, row + count), inputs,
                          linear.bias.empty() ? nullptr : &linear.bias[row], wide, stride);
        for (std::size_t token = 0; token < inputs.tokens; ++token) {
          kernels::convert(std::span(wide + token * stride, count),
                           out.slice((first + token) * rows + row, count));
        }
      }
    }
  });
}

void Executor::finish(ThreadTeam& team, const Linear& linear, const kernels::Inputs& inputs,
                      float* out) {
  const std::size_t rows = linear.matrix.rows;
  float* mine = linear.join == Linear::Join::gather ? part_.hold(inputs.tokens * rows) : out;
  team.run([&](std::size_t member) {
    multiply_rows(linear, part_of(rows, strip_rows, member, team.size()), inputs, mine, rows);
  });
  if (linear.join == Linear::Join::sum) comm_->all_reduce(std::span(out, inputs.tokens * rows));
  if (linear.join == Linear::Join::gather) gather(linear, mine, inputs.tokens, out);
}

void Executor::gather(const Linear& linear, const float* mine, std::size_t tokens, float* out) {
  const std::vector<std::size_t>& starts = linear.starts;
  float* by_rank = tokens == 1 ? out : parts_.hold(tokens * linear.outputs());
  std::vector<Output> parts;
  for (int rank = 0; rank < comm_->size(); ++rank) {
    parts.emplace_back(by_rank + starts[rank] * tokens, (starts[rank + 1] - starts[rank]) * tokens,
                       DataType::float32);
  }
  comm_->all_gather(std::span(mine, tokens * linear.matrix.rows), parts);
  if (tokens == 1) return;
  for (int rank = 0; rank < comm_->size(); ++rank) {
    const std::size_t width = starts[rank + 1] - starts[rank];
    for (std::size_t token = 0; token < tokens; ++token) {
      std::copy_n(by_rank + starts[rank] * tokens + token * width, width,
                  out + token * linear.outputs() + starts[rank]);
    }
  }
}

void Executor::look_up(ThreadTeam& team, const Linear& table, std::span<const std::int64_t> ids,
                       float* out) {
  check_indices(ids, table.outputs(), "token id");
  const bool is_split = table.join == Linear::Join::gather;
  const std::size_t first = is_split ? table.starts[comm_->rank()] : 0;
  const std::size_t width = table.matrix.columns;
  team.for_tokens(ids.size(), [&](std::size_t token) {
    const std::size_t row = static_cast<std::size_t>(ids[token]) - first;
    if (row < table.matrix.rows) return kernels::read_row(table.matrix, row, out + token * width);
    std::fill_n(out + token * width, width, 0.0F);
  });
  if (is_split) comm_->all_reduce(std::span(out, ids.size() * width));
}

void multiply_rows(const Linear& linear, Range rows, const kernels::Inputs& inputs, float* out,
                   std::size_t stride) {
  if (rows.size() == 0) return;
  kernels::multiply(linear.matrix.rows_between(rows.first, rows.last), inputs,
                    linear.bias.empty() ? nullptr : &linear.bias[rows.first], out + rows.first,
                    stride);
}

void check_indices(std::span<const std::int64_t> values, std::size_t limit, const char* what) {
  for (const std::int64_t value : values) {
    if (static_cast<std::size_t>(value) < limit) continue;
    fail(ErrorKind::invalid_argument, "{} {} is out of range: this model has 0 to {}", what, value,
         limit - 1);
  }
}

}  // namespace shoal::inference
