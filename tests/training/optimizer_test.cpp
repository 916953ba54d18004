#include "training/optimizer.h"

#include <numeric>
#include <random>

#include "ranks.h"
#include "training/errors.h"
#include "training/host_shards.h"

namespace shoal::testing {
namespace {

using training::GradientEdit;
using training::ParameterShape;

TEST(Plan, GivesEveryElementOneOwner) {
  std::mt19937_64 random(3);
  for (int size = 1; size <= 9; ++size) {
    std::vector<ParameterShape> shapes(200);
    for (ParameterShape& shape : shapes) {
      shape = {random() % 2 == 0 ? DataType::float32 : DataType::bfloat16,
               random() % (std::size_t{1} << random() % 22), false};
    }
    std::vector<std::size_t> covered(shapes.size());
    for (int rank = 0; rank < size; ++rank) {
      training::Plan plan(rank, size);
      plan.add(shapes);
      for (std::size_t i = 0; i < shapes.size(); ++i) {
        const training::Range piece = plan.parameters()[i].piece;
        if (piece.count() != 0) {
          ASSERT_EQ(std::exchange(covered[i], piece.last), piece.first);
        }
      }
    }
    for (std::size_t i = 0; i < shapes.size(); ++i) EXPECT_EQ(covered[i], shapes[i].count);
  }
}

// Plain SGD at rate 1 on small whole numbers, so that every sum is exact.
class Trainer {
 public:
  static constexpr std::array<std::size_t, 6> counts{300'001, 7, 0, 1000, 270'000, 64};

  Trainer(Communicator& comm, bool share)
      : optimizer(training::groups_from(comm),
                  [share](training::Exchange& exchange, const training::Plan& plan) {
                    return std::make_unique<training::HostShards>(
                        exchange, plan, training::HostOptions{in_sequence, share});
                  },
                  {}),
        shards_(static_cast<training::HostShards&>(optimizer.shards())),
        ranks_(comm.size()) {
    const std::vector<float> start(counts[0], static_cast<float>(comm.rank()));
    std::vector<ParameterShape> shapes;
    std::vector<Input> values;
    for (const std::size_t count : counts) {
      shapes.push_back({DataType::float32, count, false});
      values.emplace_back(std::span(start).first(count));
    }
    optimizer.add(shapes);
    shards_.fill(values);
  }

  static float pattern(std::size_t element) { return static_cast<float>(element % 5); }

  void deliver(int parameter, float size) {
    const auto values = std::make_shared<std::vector<float>>(counts[parameter]);
    for (std::size_t i = 0; i < values->size(); ++i) (*values)[i] = size * pattern(i);
    optimizer.reducer().deliver({parameter, *values, values}, ranks_);
  }

  training::Outcome step(double rate = 1) {
    const std::array settings{kernels::UpdateSettings{kernels::Rule::sgd, rate}};
    const std::array<int, counts.size()> groups{};
    optimizer.step({settings, groups, {}, {}});
    for (int i = 0; i < std::ssize(counts); ++i) {
      optimizer.reducer().edit(i, {GradientEdit::Kind::discard});
    }
    return optimizer.take_outcome().value();
  }

  std::span<float> weights(int parameter) const {
    return {reinterpret_cast<float*>(shards_.visible_weights(parameter).data), counts[parameter]};
  }

  // What this rank alone reads of a gradient.
  std::vector<float> fetch(int parameter) {
    optimizer.reducer().finish_passes();
    std::vector<float> whole(counts[parameter]);
    optimizer.server()->fetch(parameter, training::Slot::gradient,
                              optimizer.plan().pieces(parameter), whole);
    return whole;
  }

  training::Optimizer optimizer;

 private:
  training::HostShards& shards_;
  double ranks_;  // As a factor, it turns the mean into a sum.
};

TEST(Optimizer, SumsGradientsThatComeInAnyOrderAndNumber) {
  for (int size = 1; size <= 4; ++size) {
    run_as_threads(size, [size](Communicator& comm) {
      Trainer trainer(comm, size != 3);
      std::array<float, Trainer::counts.size()> totals{};
      std::mt19937 random(size);
      for (int step = 0; step < 8; ++step) {
        for (int rank = 0; rank < size; ++rank) {
          for (unsigned passes = random() % 3; passes > 0; --passes) {
            for (unsigned deliveries = random() % 12; deliveries > 0; --deliveries) {
              const auto parameter = static_cast<int>(random() % totals.size());
              const auto amount = static_cast<float>(random() % 9);
              totals[parameter] += amount;
              if (rank == comm.rank()) trainer.deliver(parameter, amount);
            }
            if (rank == comm.rank()) trainer.optimizer.reducer().end_pass();
          }
        }
        trainer.step();
        for (int i = 0; i < std::ssize(totals); ++i) {
          const std::span<float> weights = trainer.weights(i);
          for (std::size_t at = 0; at < weights.size(); at += 13) {
            ASSERT_EQ(weights[at], -totals[i] * Trainer::pattern(at)) << i << " at " << at;
          }
        }
      }
    });
  }
}

TEST(Optimizer, OneRankReadsAWholeGradientWhileTheOthersWaitElsewhere) {
  run_as_threads(3, [](Communicator& comm) {
    Trainer trainer(comm, true);
    trainer.deliver(0, 1);
    trainer.optimizer.reducer().end_pass();
    if (comm.rank() == 1) {
      const std::vector<float> whole = trainer.fetch(0);
      for (std::size_t at = 0; at < whole.size(); ++at)
        ASSERT_EQ(whole[at], 3 * Trainer::pattern(at));
    }
    comm.barrier();
  });
}

TEST(Optimizer, AdoptsEqualEditsAndNamesUnequalOnes) {
  for (const bool share : {true, false}) {
    run_as_threads(2, [share](Communicator& comm) {
      Trainer trainer(comm, share);
      trainer.weights(4)[269'999] = 5;
      trainer.deliver(4, 0.5);
      trainer.step();
      EXPECT_EQ(trainer.weights(4)[269'999], 5 - Trainer::pattern(269'999));

      trainer.weights(3)[10] = static_cast<float>(comm.rank());
      try {
        trainer.step();
        ADD_FAILURE() << "nothing was thrown";
      } catch (const training::ParameterError& error) {
        EXPECT_EQ(error.parameter(), 3);
      }
    });
  }
}

TEST(Optimizer, SkipsOnAllRanksAndRefusesUnequalSettings) {
  run_as_threads(3, [](Communicator& comm) {
    Trainer trainer(comm, true);
    trainer.deliver(1, comm.rank() == 2 ? HUGE_VALF : 1);
    EXPECT_TRUE(trainer.step().skipped);
    trainer.deliver(1, 1);
    EXPECT_THAT(error_of(ErrorKind::mismatch, [&] { trainer.step(comm.rank() == 1 ? 2 : 1); }),
                ::testing::HasSubstr("differs between rank 0 and rank 1"));
    EXPECT_THAT(trainer.weights(1), ::testing::Each(0));
    EXPECT_EQ(trainer.optimizer.guard.skipped, 1);
  });
}

TEST(StepGuard, HalvesOnOverflowAndDoublesAfterAGoodRun) {
  training::StepGuard guard{true, 8};
  guard.record(false);
  EXPECT_EQ(guard.loss_scale, 4);
  for (int i = 1; i < guard.growth_interval; ++i) guard.record(true);
  EXPECT_EQ(guard.loss_scale, 4);
  guard.record(true);
  EXPECT_EQ(guard.loss_scale, 8);
}

TEST(StepGuard, HysteresisForgivesOverflowsUntilTheScaleGrowsOrAStepIsGood) {
  for (const bool consecutive : {false, true}) {
    training::StepGuard guard{true, 8, 3, 100, 2, consecutive};
    for (const bool is_finite : {false, true, false}) guard.record(is_finite);
    EXPECT_EQ(guard.loss_scale, consecutive ? 8 : 4);
    for (int i = 0; i < 3; ++i) guard.record(false);
    EXPECT_EQ(guard.loss_scale, 3);
  }
}

}  // namespace
}  // namespace shoal::testing
