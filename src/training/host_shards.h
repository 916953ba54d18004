#pragma once

#include <future>
#include <thread>

#include "base/parallel.h"
#include "training/host_gradients.h"
#include "training/shards.h"
#include "training/weights.h"

namespace shoal::training {

struct HostOptions {
  ParallelFor parallel_for;
  bool share_weights = true;
  WireFormat wire = WireFormat::exact;  // For gradients and weights, if the exchange has a cluster.
  bool pack_moments = false;            // Adam's, in 8 bits. Not for float64 weights.
  // For a model that runs on a device: called when a bucket's settled weights are new and whole.
  std::function<void(int bucket)> send_to_device{};
};

// Shards in the host's memory, which its cores update. A node's ranks share the weights.
class HostShards : public ClippedOnHost {
 public:
  HostShards(Exchange& exchange, const Plan& plan, HostOptions options);

  // After grow(): `values` has each new parameter's elements, of which rank 0's become everyone's.
  // Those of a local parameter are ignored. Collective.
  void fill(std::span<const Input> values);

  HostGradients& gradients() final { return gradients_; }
  [[nodiscard]] bool packs_moments() const final { return options_.pack_moments; }
  [[nodiscard]] Pacing pacing() const final { return is_offloaded() ? offloaded_pacing : Pacing(); }
  void grow(std::size_t bytes) final;
  [[nodiscard]] ShardServer::Reader reader(int parameter) const final;
  WeightChanges find_changes() final;
  void adopt_changes(Exchange& exchange, WeightChanges anywhere, bool overwriting) final;
  void measure(std::span<const LocalParameter> locals) final;
  void update(std::span<const Update> updates,
              std::span<const kernels::UpdateSettings> settings) final;
  void publish(std::span<const int> buckets) final;
  void settle(Exchange& exchange, std::span<const Update> trained) final;
  void publish_all(Exchange& exchange) final;

  [[nodiscard]] const State& state() const { return state_; }
  // All of a sharded parameter, for the model to use, and what keeps it mapped.
  [[nodiscard]] Output visible_weights(int parameter) const;
  [[nodiscard]] std::shared_ptr<void> weights_owner(int parameter) const;
  // This rank's piece of a sharded parameter, as the optimizer writes it.
  [[nodiscard]] Output settled_piece(int parameter) const;
  // All of a bucket, in each of those two views.
  [[nodiscard]] Output visible_bucket(int bucket) const;
  [[nodiscard]] Output settled_bucket(int bucket) const;
  [[nodiscard]] bool weights_are_shared() const;

 protected:
  const Plan& plan_;

 private:
  struct Job {
    const kernels::UpdateSettings* settings;
    kernels::UpdateArgs args;
    int parameter;
  };

  // A device runs far behind the host that feeds it, and would starve if backward paused early.
  static constexpr Pacing offloaded_pacing{2048 * mib};

  [[nodiscard]] bool is_offloaded() const { return static_cast<bool>(options_.send_to_device); }
  [[nodiscard]] WeightBlock& block_of(int parameter) const;
  [[nodiscard]] Range bytes_of(int parameter, Range elements) const;
  [[nodiscard]] Job job_for(const Update& update, const kernels::UpdateSettings& settings,
                            Output weights, Input gradient, double factor) const;
  void run(std::span<const Job> jobs) const;
  void adopt_edits(Exchange& exchange);
  void publish_exactly(Exchange& exchange, int bucket);
  void restart_wire(int first_bucket = 0);

  Exchange& exchange_;
  HostOptions options_;
  State state_;
  std::vector<std::shared_ptr<WeightBlock>> blocks_;
  std::vector<int> block_index_;  // For each bucket.
  int filled_buckets_ = 0;
  std::optional<NarrowWire> wire_;
  HostGradients gradients_{exchange_, plan_, state_, wire_,
                           is_offloaded() ? options_.parallel_for : nullptr};
  // Between update() and publish(), if the two overlap.
  std::map<int, std::future<void>> updated_;  // By bucket.
  std::jthread updater_;
};

}  // namespace shoal::training
