#include "training/exchange.h"

#include <algorithm>

#include "base/numbers.h"
#include "kernels/reduce/reduce.h"

namespace shoal::training {
namespace {

class CommunicatorExchange final : public Exchange {
 public:
  explicit CommunicatorExchange(Communicator comm) : comm_(std::move(comm)) {
    if (comm_.nodes() > 1) node_ = comm_.split_part(comm_.node_of(comm_.rank()), "node");
  }

  [[nodiscard]] int rank() const override { return comm_.rank(); }
  [[nodiscard]] int size() const override { return comm_.size(); }
  Communicator* communicator() override { return &comm_; }
  Communicator* node() override { return node_ ? &*node_ : &comm_; }
  Communicator* cluster() override { return node_ ? &comm_ : nullptr; }

  // On one node, the result should still be in the L2 cache when it is added to the shard. The
  // network falls idle between calls, so there they should be long.
  [[nodiscard]] std::size_t chunk_bytes() const override {
    return node_ ? std::max(round_up(8 * mib / size(), 4 * kib), 16 * kib) : 128 * kib;
  }

  void reduce_scatter(std::span<const Input> inputs, Output output, double factor) override {
    comm_.reduce_scatter(inputs, output, Reduction::premul_sum(factor));
  }

  void all_gather(Output parts) override {
    const std::size_t count = parts.count / size();
    comm_.all_gather(parts.slice(rank() * count, count), parts);
  }

  void all_gather_shared(Output parts) override {
    if (node_) comm_.all_gather_shared(parts);
  }

  void all_reduce(Output data, ReduceOp op) override { comm_.all_reduce(data, op); }
  void broadcast(Output data) override { comm_.broadcast(data, 0); }
  void abort(const std::string& reason) override {
    comm_.abort(reason);
    if (node_) node_->abort(reason);
  }

 private:
  Communicator comm_;
  std::optional<Communicator> node_;  // Only if that is not all of it.
};

class SoloExchange final : public Exchange {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  Communicator* node() override { return nullptr; }
  [[nodiscard]] std::size_t chunk_bytes() const override { return 128 * kib; }

  void reduce_scatter(std::span<const Input> inputs, Output output, double factor) override {
    kernels::reduce({output.type,
                     ReduceOp::premul_sum,
                     {&inputs[0].data, 1},
                     {&factor, 1},
                     {&output.data, 1},
                     output.count});
  }

  void all_gather(Output /*parts*/) override {}
  void all_reduce(Output /*data*/, ReduceOp /*op*/) override {}
  void broadcast(Output /*data*/) override {}
  void abort(const std::string& /*reason*/) override {}
};

}  // namespace

std::vector<std::string> gather_texts(Exchange& exchange, const std::string& mine) {
  const std::vector<std::size_t> lengths = gather_values(exchange, mine.size());
  const std::size_t room = std::ranges::max(lengths);
  std::string all(room * lengths.size(), '\0');
  mine.copy(all.data() + room * exchange.rank(), room);
  exchange.all_gather({all.data(), all.size(), DataType::uint8});
  std::vector<std::string> texts;
  for (const std::size_t length : lengths) texts.push_back(all.substr(room * texts.size(), length));
  return texts;
}

std::unique_ptr<Exchange> solo_exchange() {
  return std::make_unique<SoloExchange>();
}

std::unique_ptr<Exchange> exchange_over(Communicator comm) {
  return std::make_unique<CommunicatorExchange>(std::move(comm));
}

}  // namespace shoal::training
