// The collectives' entry points. Each validates its arguments, says what goes to and comes from
// each rank, and hands that to an algorithm.

#include "shoal/communicator.h"

#include <algorithm>

#include "base/fail.h"
#include "collectives/group.h"

namespace shoal {
namespace {

// One call in the making. Lives inside the group's turn.
class Collective {
 public:
  Collective(Group& group, CallKind kind, Input named_by)
      : group_(group), call_{kind, named_by.type, named_by.count} {}

  [[nodiscard]] int rank() const { return group_.rank_map.rank(); }
  [[nodiscard]] std::size_t size() const { return group_.sends.size(); }
  [[nodiscard]] bool is_root() const { return call_.root == rank(); }

  // The invalid call still takes part in a round, so that ranks with a valid one do not wait for
  // it, or pair theirs with this rank's next.
  [[noreturn]] void reject(const std::string& reason) {
    Call rejected{CallKind::rejected};
    rejected.rejection = reason;
    group_.collectives->agree(rejected);
    throw Rejection(ErrorKind::invalid_argument, reason);
  }

  void set_root(int root) {
    require(root >= 0 && static_cast<std::size_t>(root) < size(),
            "the root is {}, but the group has ranks 0 to {}", root, size() - 1);
    call_.root = root;
  }

  void set_reduction(Reduction reduction) {
    if (!is_defined(reduction.op, call_.type)) {
      require(false, "{} is not defined for {}", name_of(reduction.op), name_of(call_.type));
    }
    call_.reduction = reduction;
  }

  // After the reduction, if there is one.
  void set_wire(const Wire& wire) {
    if (wire.format == WireFormat::exact) return;
    const ReduceOp op = call_.reduction.op;
    require(op == ReduceOp::sum || op == ReduceOp::avg || op == ReduceOp::premul_sum,
            "{} cannot use {} on the wire, as sums and means can", name_of(op),
            name_of(wire.format));
    const bool gathers =
        call_.kind == CallKind::all_gather || call_.kind == CallKind::all_gather_shared;
    require(gathers ? wire.residuals == nullptr : !wire.as_difference,
            "residuals are for reductions, and differences for all_gather");
    call_.wire = wire;
  }

  void require_like(Input input, Input output) {
    require_type(output.type);
    require(output.count == input.count, "the input has {} elements, but the output has {}",
            input.count, output.count);
  }

  void send_nothing() { send_to_all({nullptr, 0, call_.type}); }
  void send_to_all(Input input) { std::ranges::fill(group_.sends, input); }
  void send_to(int peer, Input input) { group_.sends[peer] = input; }
  void send_each(Input whole) { cut(whole, group_.sends); }
  void send_each(std::span<const Input> list) { take(list, group_.sends); }

  void receive_nothing() { receive_from_all({nullptr, 0, call_.type}); }
  void receive_from_all(Output output) { std::ranges::fill(group_.receives, output); }
  void receive_from(int peer, Output output) { group_.receives[peer] = output; }
  void receive_each(Output whole) { cut(whole, group_.receives); }
  void receive_each(std::span<const Output> list) { take(list, group_.receives); }

  void move() { perform(&Collectives::move, with_pieces()); }
  void reduce_scatter() { perform(&Collectives::reduce_scatter, with_pieces()); }
  void reduce(Input input, Output output) { perform(&Collectives::reduce, call_, input, output); }
  void agree() { perform(&Collectives::agree, call_); }

 private:
  template <class Algorithm, class... Arrays>
  void perform(Algorithm algorithm, const Call& call, Arrays... arrays) {
    const auto start = group_.meter.begin(call);
    (*group_.collectives.*algorithm)(call, arrays...);
    if (start) group_.meter.end(*start);
  }

  template <class... Args>
  void require(bool condition, std::format_string<Args...> format, Args&&... args) {
    if (condition) return;
    reject(std::format("{}: {}", name_of(call_.kind),
                       std::format(format, std::forward<Args>(args)...)));
  }

  void require_type(DataType type) {
    if (type == call_.type) return;
    require(false, "the arrays mix {} and {}", name_of(call_.type), name_of(type));
  }

  template <class Array>
  void cut(Array whole, std::vector<Array>& pieces) {
    require_type(whole.type);
    const std::size_t count = whole.count / size();
    require(count * size() == whole.count, "{} elements do not divide among {} ranks", whole.count,
            size());
    for (std::size_t i = 0; i < size(); ++i) pieces[i] = whole.slice(i * count, count);
  }

  template <class Array>
  void take(std::span<const Array> list, std::vector<Array>& pieces) {
    require(list.size() == size(), "a list has {} arrays, but the group has {} ranks", list.size(),
            size());
    for (const Array& array : list) require_type(array.type);
    std::ranges::copy(list, pieces.begin());
  }

  const Call& with_pieces() {
    const Input own = group_.sends[rank()];
    const std::size_t kept = group_.receives[rank()].count;
    require(own.count == kept, "rank {} has {} elements for itself, but room for {}", rank(),
            own.count, kept);
    call_.sends = group_.sends;
    call_.receives = group_.receives;
    return call_;
  }

  Group& group_;
  Call call_;
};

const JobOptions default_options;

template <class Body>
void make_call(Group& group, CallKind kind, Input named_by, const Body& body) {
  group.in_turn(default_options, [&] {
    Collective call(group, kind, named_by);
    body(call);
  });
}

// What a call on a list is named by in errors.
Input whole_of(std::span<const Input> list) {
  Input whole(nullptr, 0, list.empty() ? DataType::byte : list.front().type);
  for (const Input& array : list) whole.count += array.count;
  return whole;
}

Input whole_of(Input array) {
  return array;
}

// The calls below take either one array, to be cut evenly, or a list.

template <class Inputs>
void reduce_scatter_any(Group& group, Inputs inputs, Output output, Reduction reduction,
                        const Wire& wire) {
  const Input named_by(nullptr, whole_of(inputs).count, output.type);
  make_call(group, CallKind::reduce_scatter, named_by, [&](Collective& call) {
    call.set_reduction(reduction);
    call.set_wire(wire);
    call.send_each(inputs);
    call.receive_from_all(output);
    call.reduce_scatter();
  });
}

template <class Outputs>
void all_gather_any(Group& group, Input input, Outputs outputs, const Wire& wire = {}) {
  make_call(group, CallKind::all_gather, input, [&](Collective& call) {
    call.set_wire(wire);
    call.send_to_all(input);
    call.receive_each(outputs);
    call.move();
  });
}

template <class Outputs>
void gather_any(Group& group, Input input, Outputs outputs, int root) {
  make_call(group, CallKind::gather, input, [&](Collective& call) {
    call.set_root(root);
    call.send_nothing();
    call.send_to(root, input);
    call.is_root() ? call.receive_each(outputs) : call.receive_nothing();
    call.move();
  });
}

template <class Inputs>
void scatter_any(Group& group, Inputs inputs, Output output, int root) {
  make_call(group, CallKind::scatter, output, [&](Collective& call) {
    call.set_root(root);
    call.is_root() ? call.send_each(inputs) : call.send_nothing();
    call.receive_nothing();
    call.receive_from(root, output);
    call.move();
  });
}

template <class Inputs, class Outputs>
void all_to_all_any(Group& group, Inputs inputs, Outputs outputs) {
  make_call(group, CallKind::all_to_all, whole_of(inputs), [&](Collective& call) {
    call.send_each(inputs);
    call.receive_each(outputs);
    call.move();
  });
}

}  // namespace

void Communicator::barrier() {
  make_call(*group_, CallKind::barrier, {}, [](Collective& call) { call.agree(); });
}

void Communicator::reject(const std::string& reason) {
  make_call(*group_, CallKind::rejected, {}, [&](Collective& call) { call.reject(reason); });
  std::terminate();  // The line above always throws.
}

void Communicator::broadcast(Output data, int root) {
  make_call(*group_, CallKind::broadcast, data, [&](Collective& call) {
    call.set_root(root);
    call.is_root() ? call.send_to_all(data) : call.send_nothing();
    call.receive_nothing();
    call.receive_from(root, data);
    call.move();
  });
}

void Communicator::all_reduce(Input input, Output output, Reduction reduction, const Wire& wire) {
  make_call(*group_, CallKind::all_reduce, input, [&](Collective& call) {
    call.set_reduction(reduction);
    call.set_wire(wire);
    call.require_like(input, output);
    call.reduce(input, output);
  });
}

void Communicator::reduce(Input input, Output output, int root, Reduction reduction) {
  make_call(*group_, CallKind::reduce, input, [&](Collective& call) {
    call.set_root(root);
    call.set_reduction(reduction);
    if (call.is_root()) call.require_like(input, output);
    call.reduce(input, call.is_root() ? output : Output());
  });
}

void Communicator::reduce_scatter(Input input, Output output, Reduction reduction,
                                  const Wire& wire) {
  reduce_scatter_any(*group_, input, output, reduction, wire);
}

void Communicator::reduce_scatter(std::span<const Input> inputs, Output output, Reduction reduction,
                                  const Wire& wire) {
  reduce_scatter_any(*group_, inputs, output, reduction, wire);
}

void Communicator::all_gather(Input input, Output output, const Wire& wire) {
  all_gather_any(*group_, input, output, wire);
}

void Communicator::all_gather(Input input, std::span<const Output> outputs) {
  all_gather_any(*group_, input, outputs);
}

void Communicator::all_gather_shared(Output parts) {
  make_call(*group_, CallKind::all_gather_shared, parts, [&](Collective& call) {
    call.receive_each(parts);
    call.send_to_all(group_->receives[rank()]);
    call.move();
  });
}

void Communicator::all_gather_shared(Input input, Output parts, const Wire& wire) {
  make_call(*group_, CallKind::all_gather_shared, {parts.data, parts.count, input.type},
            [&](Collective& call) {
              call.set_wire(wire);
              call.receive_each(parts);
              call.send_to_all(input);
              call.move();
            });
}

void Communicator::gather(Input input, Output output, int root) {
  gather_any(*group_, input, output, root);
}

void Communicator::gather(Input input, std::span<const Output> outputs, int root) {
  gather_any(*group_, input, outputs, root);
}

void Communicator::scatter(Input input, Output output, int root) {
  scatter_any(*group_, input, output, root);
}

void Communicator::scatter(std::span<const Input> inputs, Output output, int root) {
  scatter_any(*group_, inputs, output, root);
}

void Communicator::all_to_all(Input input, Output output) {
  all_to_all_any(*group_, input, output);
}

void Communicator::all_to_all(std::span<const Input> inputs, std::span<const Output> outputs) {
  all_to_all_any(*group_, inputs, outputs);
}

}  // namespace shoal
