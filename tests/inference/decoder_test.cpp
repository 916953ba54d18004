// Agreement with Transformers is tested from Python. These run the threads and ranks under the
// sanitizers, and compare ways of doing the same work.

#include "inference/decoder.h"

#include <numeric>
#include <random>

#include "ranks.h"

namespace shoal::testing {
namespace {

using namespace inference;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr std::size_t width = 40, head_size = 6, heads = 3, inner = 70, vocabulary = 50;
const std::vector<float> frequencies{1, 0.1F, 0.01F};

std::shared_ptr<Executor> executor_with(int threads, Communicator* comm = nullptr) {
  const auto launch = [threads](const std::function<void(int, int)>& body) {
    std::vector<std::jthread> others;
    for (int index = 1; index < threads; ++index) others.emplace_back(body, index, threads);
    body(0, threads);
  };
  return std::make_shared<Executor>(comm, launch, [] {});
}

// The same random model on any number of ranks. Its query heads share one key/value head.
Model model_for(Executor& executor, std::size_t rank, std::size_t size, std::size_t window) {
  std::mt19937 random(1);
  const auto linear = [&](std::size_t rows, std::size_t columns, Range kept_rows,
                          Range kept_columns, Linear::Join join = Linear::Join::none) {
    std::vector<float> values(rows * columns);
    for (float& value : values) value = std::uniform_real_distribution(-0.3F, 0.3F)(random);
    const float* first = &values[kept_rows.first * columns + kept_columns.first];
    Linear part{
        executor.pack({reinterpret_cast<const std::byte*>(first), DataType::float32, columns, 1},
                      kept_rows.size(), kept_columns.size(), kernels::WeightType::float32),
        {},
        size > 1 ? join : Linear::Join::none,
        {0}};
    for (std::size_t peer = 0; peer < size; ++peer) {
      part.starts.push_back(part_of(rows, 1, peer, size).last);
    }
    return part;
  };
  const Range all{0, width};
  const Range queries = part_of(heads * head_size, head_size, rank, size);
  const Range features = part_of(inner, 1, rank, size);
  const Norm norm{std::vector<float>(width, 1), {}, 1e-5F};

  Model model;
  model.embedding = model.head =
      linear(vocabulary, width, part_of(vocabulary, 1, rank, size), all, Linear::Join::gather);
  for (int index = 0; index < 2; ++index) {
    Layer& layer = model.layers.emplace_back();
    layer.attention_norm = layer.mlp_norm = model.final_norm = norm;
    layer.projections = {linear(heads * head_size, width, queries, all),
                         linear(2 * head_size, width, {0, 2 * head_size}, all)};
    layer.rotates = true;
    layer.window = window;
    layer.attention_output = linear(width, heads * head_size, all, queries, Linear::Join::sum);
    layer.expansions = {linear(inner, width, features, all), linear(inner, width, features, all)};
    layer.mlp_output = linear(width, inner, all, features, Linear::Join::sum);
  }
  model.head_size = head_size;
  model.group_sizes = {queries.size() / head_size};
  return model;
}

struct Runner {
  explicit Runner(int threads, Communicator* comm = nullptr, std::size_t window = 0)
      : executor(executor_with(threads, comm)),
        decoder(executor, comm != nullptr ? model_for(*executor, comm->rank(), comm->size(), window)
                                          : model_for(*executor, 0, 1, window)) {}

  std::vector<float> last_logits(std::span<const std::int64_t> ids, std::size_t sequences = 1) {
    std::vector<float> logits(sequences * vocabulary);
    decoder.run({sequences, ids, {}, {}, frequencies}, cache, logits.data());
    return logits;
  }

  std::shared_ptr<Executor> executor;
  Decoder decoder;
  Cache cache{decoder.cache_shape()};
};

std::vector<std::int64_t> text_of(std::size_t length) {
  std::vector<std::int64_t> ids(length);
  for (std::size_t at = 0; at < length; ++at) ids[at] = scramble(at) % vocabulary;
  return ids;
}

// Many tokens are divided among the threads, and few share each thread's rows.
TEST(Executor, ALayerGivesTheSameBitsForAnyTokensThreadsAndTypes) {
  constexpr std::size_t rows = 1100;
  constexpr std::size_t tokens = 401;
  std::mt19937 random(2);
  const auto small_integers = [&](std::size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random() % 3) - 1;
    return values;
  };
  const std::vector<float> weights = small_integers(rows * width);
  const std::vector<float> bias = small_integers(rows);
  const std::vector<float> inputs = small_integers(tokens * width);
  std::vector<float> expected;
  for (std::size_t at = 0; at < tokens * rows; ++at) {
    const auto input = std::span(inputs).subspan(at / rows * width, width);
    expected.push_back(std::inner_product(input.begin(), input.end(), &weights[at % rows * width],
                                          bias[at % rows]));
  }

  for (const int threads : {2, 5}) {
    const auto executor = executor_with(threads);
    const Linear linear{executor->pack({reinterpret_cast<const std::byte*>(weights.data()),
                                        DataType::float32, width, 1},
                                       rows, width, kernels::WeightType::float32),
                        bias,
                        Linear::Join::none,
                        {}};
    for (const DataType type : {DataType::float32, DataType::bfloat16, DataType::float16}) {
      std::vector<float> in_memory(inputs.size());
      std::vector<float> out_memory(expected.size());
      const Output in(in_memory.data(), in_memory.size(), type);
      const Output out(out_memory.data(), out_memory.size(), type);
      kernels::convert(inputs, in);
      executor->work([&](ThreadTeam& team) { executor->apply(team, linear, in, out); });
      std::vector<float> found(expected.size());
      kernels::convert(out, found);
      EXPECT_TRUE(found == expected) << threads << " threads, " << name_of(type);
    }
  }
}

TEST(Decoder, GivesTheSameForAnyRanksThreadsAndSteps) {
  const std::vector<std::int64_t> ids = text_of(most_tokens + 20);
  for (const std::size_t window : {0, 290}) {
    const std::vector<float> expected = Runner(1, nullptr, window).last_logits(ids);
    for (const int size : {1, 2, 3}) {
      run_as_threads(size, [&](Communicator& comm) {
        Runner runner(4 - size, &comm, window);
        std::vector<float> logits;
        std::span<const std::int64_t> left(ids);
        for (const std::size_t count : {1, 2, 30, 400, 101, 1, 1}) {
          logits = runner.last_logits(left.first(count));
          left = left.subspan(count);
        }
        EXPECT_THAT(logits, Pointwise(FloatNear(1e-4), expected));
      });
    }
  }
}

TEST(Decoder, ContinuesTheSelectedSequences) {
  const std::vector<std::int64_t> ids = text_of(3 * 35);
  const std::vector<std::int64_t> chosen{2, 0, 2, 2};
  Runner runner(2);
  runner.last_logits(ids, 3);
  runner.cache.select(chosen);
  runner.cache.shorten(2);
  const std::vector<std::int64_t> next{1, 2, 3, 4};
  const std::vector<float> logits = runner.last_logits(next, 4);
  for (std::size_t index = 0; index < chosen.size(); ++index) {
    std::vector text(ids.begin() + chosen[index] * 35, ids.begin() + chosen[index] * 35 + 33);
    text.push_back(next[index]);
    EXPECT_THAT(std::vector(&logits[index * vocabulary], logits.data() + (index + 1) * vocabulary),
                Pointwise(FloatNear(1e-4), Runner(1).last_logits(text)));
  }
}

TEST(Decoder, KeepsItsCacheThroughBadInput) {
  Runner runner(2);
  runner.last_logits(text_of(3));
  const auto complaint = [&](const std::vector<std::int64_t>& ids, std::size_t sequences) {
    return error_of(ErrorKind::invalid_argument, [&] { runner.last_logits(ids, sequences); });
  };
  EXPECT_THAT(complaint({1, 50}, 1), HasSubstr("token id 50 is out of range"));
  EXPECT_THAT(complaint({-1}, 1), HasSubstr("token id -1 is out of range"));
  EXPECT_THAT(complaint({}, 1), HasSubstr("no tokens"));
  EXPECT_THAT(complaint({1, 2}, 2), HasSubstr("holds 1 sequences"));
  EXPECT_EQ(runner.cache.length(), 3);
}

TEST(Decoder, RefusesPartsThatDoNotFit) {
  const auto executor = executor_with(1);
  Model model = model_for(*executor, 0, 1, 0);
  model.layers[1].projections.pop_back();
  EXPECT_THAT(
      error_of(ErrorKind::invalid_argument, [&] { const Decoder decoder(executor, model); }),
      HasSubstr("attention"));
}

}  // namespace
}  // namespace shoal::testing
