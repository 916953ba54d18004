#include "inference/decoder.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "inference/attention.h"

namespace shoal::inference {
namespace {

using kernels::strip_rows;

void apply(const Norm& norm, const float* values, float* out) {
  kernels::normalize(values, norm.weight, norm.bias.empty() ? nullptr : norm.bias.data(),
                     norm.epsilon, out);
}

}  // namespace

struct Decoder::Memory {
  explicit Memory(const Model& model) : attention(model.group_sizes, model.head_size) {}

  Attention attention;
  std::vector<Place> places;
  Scratch stream;
  Scratch update;
  Scratch inner;
  Scratch angles;
};

// Takes some of a step's tokens through the model. `stream_` is their residual stream, and
// `update_` holds what is next added to it, and in between its normalised copy.
class Decoder::Pass {
 public:
  Pass(Decoder& decoder, ThreadTeam& team, const Step& step, Cache& cache, Range range)
      : model_(decoder.model_),
        executor_(*decoder.executor_),
        memory_(*decoder.memory_),
        team_(team),
        step_(step),
        cache_(cache),
        first_(range.first),
        tokens_(range.size()),
        length_(step.ids.size() / step.sequences),
        width_(model_.embedding.matrix.columns),
        stream_(memory_.stream.hold(tokens_ * width_)),
        update_(memory_.update.hold(tokens_ * width_)),
        angles_(memory_.angles.hold(tokens_ * model_.head_size)) {}

  // Returns the end of the logits that it wrote.
  float* run(float* logits) {
    embed();
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      attend(model_.layers[index], index);
      feed_forward(model_.layers[index]);
      if (tokens_ > most_tokens / 2) executor_.check_interrupt();
    }
    return predict(logits);
  }

 private:
  void embed() {
    memory_.places.clear();
    for (std::size_t token = first_; token < first_ + tokens_; ++token) {
      memory_.places.push_back({token / length_, cache_.length() + token % length_});
    }
    executor_.look_up(team_, model_.embedding, step_.ids.subspan(first_, tokens_), update_);
    team_.for_tokens(tokens_, [&](std::size_t token) {
      const auto position = step_.positions.empty()
                                ? static_cast<std::int64_t>(memory_.places[token].index)
                                : step_.positions[first_ + token];
      float* stream = stream_ + token * width_;
      if (model_.positions.empty()) {
        std::fill_n(stream, width_, 0.0F);
      } else {
        std::copy_n(&model_.positions[position * width_], width_, stream);
      }
      float* cosines = angles_ + token * model_.head_size;
      float* sines = cosines + step_.frequencies.size();
      for (const float frequency : step_.frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        *cosines++ = std::cos(angle) * step_.rotary_scale;
        *sines++ = std::sin(angle) * step_.rotary_scale;
      }
    });
  }

  void add_and_normalize(const Norm& norm, std::size_t token, float* out) {
    kernels::blend({stream_ + token * width_, width_}, 1, update_ + token * width_, 1);
    apply(norm, stream_ + token * width_, out);
  }

  kernels::Inputs normalized_inputs(const Norm& norm, const Linear& taker) {
    const kernels::Inputs inputs = executor_.inputs_for(taker, tokens_);
    team_.for_tokens(tokens_, [&](std::size_t token) {
      add_and_normalize(norm, token, update_ + token * width_);
      kernels::prepare(inputs, token, update_ + token * width_);
    });
    return inputs;
  }

  template <class Values>
  void make_update(const Linear& linear, const Values& values_of) {
    const kernels::Inputs inputs = executor_.inputs_for(linear, tokens_);
    team_.for_tokens(tokens_,
                     [&](std::size_t token) { kernels::prepare(inputs, token, values_of(token)); });
    executor_.finish(team_, linear, inputs, update_);
  }

  void attend(const Layer& layer, std::size_t index) {
    Attention& attention = memory_.attention;
    const std::size_t stride = (attention.heads() + 2 * cache_.shape().heads) * model_.head_size;
    float* heads = memory_.inner.hold(tokens_ * stride);
    project(layer, heads, stride);
    team_.for_tokens(tokens_, [&](std::size_t token) {
      position_and_remember(layer, index, token, heads + token * stride);
    });
    attention.run(team_, {cache_, index, memory_.places, heads, stride,
                          step_.mask.empty() ? nullptr : step_.mask.data(),
                          cache_.length() + length_, layer.scale, layer.window});
    make_update(layer.attention_output, [&](std::size_t token) { return attention.result(token); });
  }

  // The threads divide the strips of all the projections as if they were one matrix.
  void project(const Layer& layer, float* heads, std::size_t stride) {
    const kernels::Inputs inputs = normalized_inputs(layer.attention_norm, layer.projections[0]);
    std::size_t strips = 0;
    for (const Linear& linear : layer.projections) strips += linear.matrix.strips();
    team_.run([&](std::size_t member) {
      const Range mine = part_of(strips * strip_rows, strip_rows, member, team_.size());
      std::size_t start = 0;
      float* out = heads;
      for (const Linear& linear : layer.projections) {
        const auto own = [&](std::size_t row) {
          return std::clamp(row, start, start + linear.matrix.rows) - start;
        };
        multiply_rows(linear, {own(mine.first), own(mine.last)}, inputs, out, stride);
        start += linear.matrix.strips() * strip_rows;
        out += linear.matrix.rows;
      }
    });
  }

  void position_and_remember(const Layer& layer, std::size_t index, std::size_t token,
                             float* heads) {
    const std::size_t size = model_.head_size;
    const std::size_t queries = memory_.attention.heads();
    const std::size_t keys = cache_.shape().heads;
    const float* cosines = angles_ + token * size;
    for (std::size_t head = 0; head < queries + keys; ++head) {
      const Norm& norm = head < queries ? layer.query_norm : layer.key_norm;
      float* values = heads + head * size;
      if (!norm.weight.empty()) apply(norm, values, values);
      if (layer.rotates) kernels::rotate(values, {cosines, size / 2}, cosines + size / 2);
    }
    const Place place = memory_.places[token];
    for (std::size_t head = 0; head < keys; ++head) {
      const Cache::Head cached = cache_.head(place.sequence, index, head);
      kernels::write_row(cached.keys, place.index, heads + (queries + head) * size);
      kernels::write_column(cached.values, place.index, heads + (queries + keys + head) * size);
    }
  }

  void feed_forward(const Layer& layer) {
    const kernels::Inputs inputs = normalized_inputs(layer.mlp_norm, layer.expansions[0]);
    const std::size_t rows = layer.expansions[0].matrix.rows;
    const std::size_t stride = round_up(rows, strip_rows) + row_gap;
    float* inner = memory_.inner.hold(layer.expansions.size() * tokens_ * stride);
    float* gates = layer.expansions.size() > 1 ? inner + tokens_ * stride : nullptr;
    team_.run([&](std::size_t member) {
      const Range mine = part_of(rows, strip_rows, member, team_.size());
      multiply_rows(layer.expansions[0], mine, inputs, inner, stride);
      if (gates != nullptr) multiply_rows(layer.expansions[1], mine, inputs, gates, stride);
      for (std::size_t at = mine.first; at < tokens_ * stride; at += stride) {
        kernels::activate(layer.activation, {inner + at, mine.size()},
                          gates != nullptr ? gates + at : nullptr);
      }
    });
    make_update(layer.mlp_output, [&](std::size_t token) { return inner + token * stride; });
  }

  float* predict(float* logits) {
    std::size_t kept = 0;
    for (std::size_t token = 0; token < tokens_; ++token) {
      if ((first_ + token) % length_ + step_.kept < length_) continue;
      add_and_normalize(model_.final_norm, token, update_ + kept++ * width_);
    }
    executor_.apply(team_, model_.head, update_, kept, logits);
    return logits + kept * model_.head.outputs();
  }

  const Model& model_;
  Executor& executor_;
  Memory& memory_;
  ThreadTeam& team_;
  const Step& step_;
  Cache& cache_;
  std::size_t first_;
  std::size_t tokens_;
  std::size_t length_;  // Of the new part of each sequence.
  std::size_t width_;
  float* stream_;
  float* update_;
  float* angles_;  // Each token's cosines, and then its sines.
};

Decoder::Decoder(std::shared_ptr<Executor> executor, Model model)
    : executor_(std::move(executor)), model_(std::move(model)) {
  inference::check(model_);
  memory_ = std::make_unique<Memory>(model_);
}

Decoder::~Decoder() = default;

Cache::Shape Decoder::cache_shape() const {
  return {model_.layers.size(), model_.group_sizes.size(), model_.head_size, model_.cache_type};
}

void Decoder::check(const Step& step, const Cache& cache) const {
  constexpr ErrorKind invalid = ErrorKind::invalid_argument;
  if (step.ids.empty() || step.sequences == 0 || step.ids.size() % step.sequences != 0) {
    fail(invalid, "the input has no tokens");
  }
  if (cache.shape() != cache_shape()) fail(invalid, "the cache was made by another model");
  const std::size_t length = step.ids.size() / step.sequences;
  const std::size_t total = cache.length() + length;
  if (step.kept > length) fail(invalid, "{} tokens have no {} logits", length, step.kept);
  if (!step.mask.empty() && step.mask.size() != step.sequences * total) {
    fail(invalid, "the attention mask must cover the {} cached and {} new tokens of {} sequences",
         cache.length(), length, step.sequences);
  }
  if (!step.positions.empty() && step.positions.size() != step.ids.size()) {
    fail(invalid, "there are {} positions for {} tokens", step.positions.size(), step.ids.size());
  }
  const bool rotates = std::ranges::any_of(model_.layers, &Layer::rotates);
  if ((rotates || !step.frequencies.empty()) && 2 * step.frequencies.size() != model_.head_size) {
    fail(invalid, "heads of size {} cannot use {} rotary frequencies", model_.head_size,
         step.frequencies.size());
  }
  check_indices(step.ids, model_.embedding.outputs(), "token id");
  if (const std::size_t learnt = model_.positions.size() / model_.embedding.matrix.columns) {
    const auto last = static_cast<std::int64_t>(total - 1);
    check_indices(step.positions.empty() ? std::span(&last, 1) : step.positions, learnt,
                  "position");
  }
}

void Decoder::run(const Step& step, Cache& cache, float* logits) {
  executor_->work([&](ThreadTeam& team) {
    check(step, cache);
    const std::size_t tokens = step.ids.size();
    cache.reserve(step.sequences, cache.length() + tokens / step.sequences);
    const std::size_t passes = divide_up(tokens, most_tokens);
    for (std::size_t pass = 0; pass < passes; ++pass) {
      logits = Pass(*this, team, step, cache, part_of(tokens, 1, pass, passes)).run(logits);
    }
    cache.extend(tokens / step.sequences);
  });
}

}  // namespace shoal::inference
