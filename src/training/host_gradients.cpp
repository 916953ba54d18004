#include "training/host_gradients.h"

#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace shoal::training {
namespace {

kernels::Magnitude scaled(const kernels::Magnitude& magnitude, double factor) {
  return {magnitude.squares * factor * factor, magnitude.largest * std::abs(factor)};
}

}  // namespace

void HostGradients::grow() {
  GradientStore::grow();
  magnitudes_.resize(entries_.size());
}

kernels::Magnitude HostGradients::magnitude(int parameter, const GradientEdit& edit) const {
  const auto factor = factor_of(parameter, edit);
  return factor ? scaled(magnitudes_[parameter].of_whole, *factor) : kernels::Magnitude();
}

HostGradients::Piece HostGradients::piece(int parameter) const {
  const Entry& entry = entries_[parameter];
  Input values = state_.of(parameter).array(Slot::gradient);
  if (!entry.is_stored) values.data = nullptr;
  return {values, entry.factor};
}

// The sum of `gradients` over a range of their bucket, in `scratch` unless it exists already.
Input HostGradients::view_of(Range range, std::span<const LocalGradient> gradients,
                             Output scratch) const {
  bool is_blank = true;
  for (const LocalGradient& gradient : gradients) {
    const Range place = plan_.parameters()[gradient.parameter].in_bucket;
    const Range part = range.within(place);
    if (part.count() == 0) continue;
    const Input values = gradient.values.slice(part.first - place.first, part.count());
    const bool covers = part.count() == range.count();
    if (covers && gradients.size() == 1 && values.type == scratch.type) return values;
    if (std::exchange(is_blank, false)) {
      if (covers) {
        kernels::assign(scratch, values);
        continue;
      }
      std::memset(scratch.data, 0, scratch.bytes());
    }
    kernels::accumulate(scratch.slice(part.first - range.first, part.count()), 1, values);
  }
  if (is_blank) std::memset(scratch.data, 0, scratch.bytes());
  return scratch;
}

// With nothing to exchange, one pass does it, and the factor is left for the update to apply.
void HostGradients::add_alone(const LocalGradient& gradient, double factor) {
  constexpr std::size_t run = 32 * kib;
  Entry& entry = entries_[gradient.parameter];
  const Output piece = state_.of(gradient.parameter).array(Slot::gradient);
  std::vector<kernels::Magnitude> of_runs(divide_up(piece.count, run));
  idle_cores_(of_runs.size(), [&](std::size_t first, std::size_t last) {
    for (std::size_t i = first; i < last; ++i) {
      const Output sum = piece.slice(i * run, std::min(run, piece.count - i * run));
      const Input values = gradient.values.slice(i * run, sum.count);
      of_runs[i] = entry.is_stored ? kernels::accumulate(sum, entry.factor / factor, values)
                                   : kernels::assign(sum, values);
    }
  });
  kernels::Magnitude& total = magnitudes_[gradient.parameter].of_piece = {};
  for (const kernels::Magnitude& of_run : of_runs) total.add(of_run);
  entry.is_stored = true;
  entry.factor = factor;
}

void HostGradients::reduce(int bucket_index, std::span<const LocalGradient> gradients,
                           double factor, const std::function<void()>& on_progress) {
  for (const LocalGradient& gradient : gradients) {
    if (gradient.await_values) gradient.await_values();
  }
  const int ranks = exchange_.size();
  if (ranks == 1 && idle_cores_) {
    for (const LocalGradient& gradient : gradients) add_alone(gradient, factor);
    return on_progress();
  }
  const Bucket& bucket = plan_.buckets()[bucket_index];
  const DataType type = kernels::wide_type_for(bucket.type);
  const std::size_t chunk = exchange_.chunk_bytes() / size_of(type);
  scratch_.resize((ranks + 1) * exchange_.chunk_bytes() / sizeof(double));
  const Output scratch(scratch_.data(), (ranks + 1) * chunk, type);
  std::vector<Input> inputs(ranks);

  for (const int member : bucket.members) magnitudes_[member].of_piece = {};
  const Range mine = plan_.slice(bucket, exchange_.rank());
  for (std::size_t done = 0; done < mine.count(); done += chunk) {
    const std::size_t count = std::min(chunk, mine.count() - done);
    for (int rank = 0; rank < ranks; ++rank) {
      const std::size_t first = plan_.slice(bucket, rank).first + done;
      inputs[rank] = view_of({first, first + count}, gradients, scratch.slice(rank * chunk, count));
    }
    const Output mean = scratch.slice(ranks * chunk, count);
    wire_ ? wire_->reduce_scatter(bucket_index, done, inputs, mean, factor / ranks)
          : exchange_.reduce_scatter(inputs, mean, factor / ranks);

    const Range reduced{mine.first + done, mine.first + done + count};
    for (const int member : bucket.members) {
      const Placement& placement = plan_.parameters()[member];
      const Range part = reduced.within(placement.in_bucket);
      if (part.count() == 0) continue;
      const Entry& entry = entries_[member];
      const std::size_t in_piece = part.first - placement.in_bucket.first - placement.piece.first;
      const Output sum = state_.of(member).array(Slot::gradient).slice(in_piece, part.count());
      const Input values = mean.slice(part.first - reduced.first, part.count());
      magnitudes_[member].of_piece.add(entry.is_stored
                                           ? kernels::accumulate(sum, entry.factor, values)
                                           : kernels::assign(sum, values));
    }
    on_progress();
  }
  for (const int member : bucket.members) {
    entries_[member].is_stored = true;
    entries_[member].factor = 1;
  }
}

void HostGradients::measure() {
  std::vector<double> squares;
  std::vector<double> largest;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const auto of_piece = entries_[i].is_stored ? magnitudes_[i].of_piece : kernels::Magnitude();
    squares.push_back(of_piece.squares);
    largest.push_back(of_piece.largest);
  }
  exchange_.all_reduce(squares, ReduceOp::sum);
  exchange_.all_reduce(largest, ReduceOp::max);
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    magnitudes_[i].of_whole = {squares[i], std::isnan(squares[i]) ? squares[i] : largest[i]};
  }
}

}  // namespace shoal::training
