// Each of torch's calls, in terms of a Communicator's.

#include <ATen/record_function.h>

#include "backend/backend.h"
#include "backend/compound.h"
#include "backend/staging.h"
#include "errors.h"

namespace shoal::torch_binding {
namespace {

using c10d::OpType;
using Tensors = Backend::Tensors;
using WorkPtr = Backend::WorkPtr;

// Torch's options make any call asynchronous by default, with the group's timeout.
const c10d::AllgatherOptions in_background;

Reduction reduction_for(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return ReduceOp::sum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::avg;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::product;
    case c10d::ReduceOp::MIN:
      return ReduceOp::min;
    case c10d::ReduceOp::MAX:
      return ReduceOp::max;
    case c10d::ReduceOp::BAND:
      return ReduceOp::bit_and;
    case c10d::ReduceOp::BOR:
      return ReduceOp::bit_or;
    case c10d::ReduceOp::BXOR:
      return ReduceOp::bit_xor;
    default:
      break;
  }
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(op.op_ == c10d::ReduceOp::PREMUL_SUM && factor != nullptr,
                    "shoal: unknown reduction, or PREMUL_SUM without a factor");
  return Reduction::premul_sum(factor->tensor_factor.defined()
                                   ? factor->tensor_factor.item<double>()
                                   : factor->double_factor);
}

// The lists in torch's C++ interface date from when one process drove several GPUs.
template <class T>
const T& only(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "shoal: this call takes one tensor or list from each rank, ",
                    "and got ", list.size());
  return list.front();
}

// Ranks other than the root pass no list, or an empty one.
Tensors only_or_none(const Backend::TensorLists& lists) {
  return lists.empty() ? Tensors() : only(lists);
}

void require_pairs(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "shoal: a coalesced call has ", inputs.size(),
                    " inputs but ", outputs.size(), " outputs");
}

}  // namespace

// `body` takes a Communicator and an Arrays, and holds on to the tensors that it uses.
template <class CallOptions, class Body>
WorkPtr Backend::collective(Entry entry, const CallOptions& options, Body body) {
  JobOptions job_options{std::nullopt, std::move(entry.label)};
  if (options.timeout != c10d::kUnsetTimeout) job_options.timeout = options.timeout;
  auto staging = Staging::for_call(entry.inputs, entry.outputs);
  if (staging && entry.is_divisible) {
    const std::string pieces = staging->divide(entry.type, entry.inputs, entry.outputs, comm_);
    if (!pieces.empty()) job_options.label = pieces;
  }
  auto job = [body = std::move(body), staging = std::move(staging)](Communicator& comm) {
    if (staging) return staging->run(comm, [&](Arrays& arrays) { body(comm, arrays); });
    Arrays arrays([&](const std::string& reason) { comm.reject(reason); });
    body(comm, arrays);
    arrays.write_back();
  };
  const std::uint64_t number = ++issued_;
  const auto make_work = [&] {
    return c10::make_intrusive<TorchWork>(rank_, entry.type, entry.title, entry.inputs,
                                          entry.outputs.vec(), number);
  };

  return translating_errors([&]() -> WorkPtr {
    if (options.asyncOp) {
      auto work = make_work();
      work->follow(comm_.submit(std::move(job), std::move(job_options)));
      return remember(std::move(work));
    }
    auto work = is_recorded || at::hasCallbacks() ? make_work() : nullptr;
    comm_.run(std::ref(job), job_options);
    if (work) work->settle();
    return is_recorded ? work : nullptr;
  });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return collective({OpType::BARRIER, "shoal:barrier", {}, {}}, options,
                    [](Communicator& comm, Arrays&) { comm.barrier(); });
}

// Every barrier of ours names all the ranks that are missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  barrier(blocking);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const auto root = static_cast<int>(options.rootRank);
  return collective({OpType::BROADCAST, "shoal:broadcast", tensors, tensors}, options,
                    [tensor = only(tensors), root](Communicator& comm, Arrays& arrays) {
                      if (comm.rank() != root) return comm.broadcast(arrays.write(tensor), root);
                      const Input data = arrays.read(tensor);  // The root's is not written.
                      comm.broadcast({const_cast<std::byte*>(data.data), data.count, data.type},
                                     root);
                    });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (only(tensors).is_sparse()) return allreduce_sparse(tensors, options);
  const Reduction reduction = reduction_for(options.reduceOp);
  return collective({OpType::ALLREDUCE, "shoal:all_reduce", tensors, tensors}, options,
                    [tensor = only(tensors), reduction](Communicator& comm, Arrays& arrays) {
                      comm.all_reduce(arrays.update(tensor), reduction);
                    });
}

WorkPtr Backend::narrow_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                                   WireFormat format, const std::shared_ptr<Residuals>& residuals) {
  return collective({OpType::ALLREDUCE, "shoal:all_reduce", tensor, tensor, {}, !residuals},
                    in_background,
                    [=, reduction = reduction_for(op)](Communicator& comm, Arrays& arrays) {
                      const Output data = arrays.update(tensor);
                      comm.all_reduce(data, data, reduction, {format, residuals.get()});
                    });
}

WorkPtr Backend::narrow_reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                                       const c10d::ReduceOp& op, WireFormat format,
                                       const std::shared_ptr<Residuals>& residuals) {
  return collective(
      {OpType::_REDUCE_SCATTER_BASE, "shoal:reduce_scatter", input, output, {}, !residuals},
      in_background, [=, reduction = reduction_for(op)](Communicator& comm, Arrays& arrays) {
        comm.reduce_scatter(arrays.read(input), arrays.write(output), reduction,
                            {format, residuals.get()});
      });
}

WorkPtr Backend::narrow_all_gather(const at::Tensor& output, const at::Tensor& input,
                                   WireFormat format) {
  return collective({OpType::_ALLGATHER_BASE, "shoal:all_gather", input, output}, in_background,
                    [=](Communicator& comm, Arrays& arrays) {
                      comm.all_gather(arrays.read(input), arrays.write(output), {format});
                    });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  const Reduction reduction = reduction_for(options.reduceOp);
  std::string label =
      c10::str("a sparse all_reduce(", tensor.scalar_type(), tensor.sizes(), ", ",
               name_of(reduction.op), ") with ", tensor.sparse_dim(), " sparse dimensions");
  return collective(
      {OpType::_ALLREDUCE_SPARSE, "shoal:sparse_all_reduce", tensors, tensors, std::move(label)},
      options, [tensor, reduction](Communicator& comm, Arrays& arrays) {
        all_reduce_sparse(comm, arrays, tensor, reduction);
      });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  const Reduction reduction = reduction_for(options.reduceOp);
  return collective(
      {OpType::ALLREDUCE_COALESCED, "shoal:all_reduce", tensors, tensors, label_of(tensors)},
      options, [tensors, reduction](Communicator& comm, Arrays& arrays) {
        all_reduce_many(comm, arrays, tensors, reduction);
      });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const auto root = static_cast<int>(options.rootRank);
  const Reduction reduction = reduction_for(options.reduceOp);
  return collective({OpType::REDUCE, "shoal:reduce", tensors, tensors}, options,
                    [tensor = only(tensors), root, reduction](Communicator& comm, Arrays& arrays) {
                      const bool is_root = comm.rank() == root;
                      const Output output = is_root ? arrays.update(tensor) : Output();
                      comm.reduce(is_root ? output : arrays.read(tensor), output, root, reduction);
                    });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const Reduction reduction = reduction_for(options.reduceOp);
  return collective(
      {OpType::REDUCE_SCATTER, "shoal:reduce_scatter", only(inputs), outputs}, options,
      [list = only(inputs), output = only(outputs), reduction](Communicator& comm, Arrays& arrays) {
        comm.reduce_scatter(arrays.read(list), arrays.write(output), reduction);
      });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  require_pairs(outputs, inputs);
  const Reduction reduction = reduction_for(options.reduceOp);
  return collective(
      {OpType::_REDUCE_SCATTER_BASE, "shoal:reduce_scatter", inputs, outputs, label_of(inputs)},
      options, [inputs, outputs, reduction](Communicator& comm, Arrays& arrays) {
        for (std::size_t i = 0; i < inputs.size(); ++i) {
          comm.reduce_scatter(arrays.read(inputs[i]), arrays.write(outputs[i]), reduction);
        }
      });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  return collective(
      {OpType::ALLGATHER, "shoal:all_gather", inputs, only(outputs)}, options,
      [input = only(inputs), list = only(outputs)](Communicator& comm, Arrays& arrays) {
        comm.all_gather(arrays.read(input), arrays.write(list));
      });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  require_pairs(outputs, inputs);
  return collective(
      {OpType::_ALLGATHER_BASE, "shoal:all_gather", inputs, outputs, label_of(inputs)}, options,
      [inputs, outputs](Communicator& comm, Arrays& arrays) {
        for (std::size_t i = 0; i < inputs.size(); ++i) {
          comm.all_gather(arrays.read(inputs[i]), arrays.write(outputs[i]));
        }
      });
}

// outputs[rank][i] gets that rank's inputs[i].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  Tensors all_outputs;
  TensorLists lists(inputs.size());
  for (const Tensors& of_rank : outputs) {
    require_pairs(of_rank, inputs);
    all_outputs.insert(all_outputs.end(), of_rank.begin(), of_rank.end());
    for (std::size_t i = 0; i < inputs.size(); ++i) lists[i].push_back(of_rank[i]);
  }
  return collective({OpType::ALLGATHER_COALESCED, "shoal:all_gather", inputs, all_outputs,
                     c10::str(inputs.size(), " tensors")},
                    options, [inputs, lists](Communicator& comm, Arrays& arrays) {
                      for (std::size_t i = 0; i < inputs.size(); ++i) {
                        comm.all_gather(arrays.read(inputs[i]), arrays.write(lists[i]));
                      }
                    });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const auto root = static_cast<int>(options.rootRank);
  const Tensors list = only_or_none(outputs);
  return collective({OpType::GATHER, "shoal:gather", inputs, list}, options,
                    [input = only(inputs), list, root](Communicator& comm, Arrays& arrays) {
                      comm.gather(arrays.read(input),
                                  arrays.write(comm.rank() == root ? list : Tensors()), root);
                    });
}

WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  const auto root = static_cast<int>(options.rootRank);
  return collective({OpType::GATHER, "shoal:gather", input, output}, options,
                    [input, output, root](Communicator& comm, Arrays& arrays) {
                      comm.gather(arrays.read(input),
                                  comm.rank() == root ? arrays.write(output) : Output(), root);
                    });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  const auto root = static_cast<int>(options.rootRank);
  const Tensors list = only_or_none(inputs);
  return collective({OpType::SCATTER, "shoal:scatter", list, outputs}, options,
                    [list, output = only(outputs), root](Communicator& comm, Arrays& arrays) {
                      comm.scatter(arrays.read(list), arrays.write(output), root);
                    });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<std::int64_t>& output_rows,
                               std::vector<std::int64_t>& input_rows,
                               const c10d::AllToAllOptions& options) {
  return collective({OpType::ALLTOALL_BASE, "shoal:all_to_all", input, output}, options,
                    [input, output, input_rows, output_rows](Communicator& comm, Arrays& arrays) {
                      comm.all_to_all(split_rows(comm, input, arrays.read(input), input_rows),
                                      split_rows(comm, output, arrays.write(output), output_rows));
                    });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return collective({OpType::ALLTOALL, "shoal:all_to_all", inputs, outputs}, options,
                    [inputs, outputs](Communicator& comm, Arrays& arrays) {
                      comm.all_to_all(arrays.read(inputs), arrays.write(outputs));
                    });
}

WorkPtr Backend::message(OpType type, const char* title, Tensors& tensors, int peer, int tag) {
  const at::Tensor& tensor = only(tensors);
  return translating_errors([&] {
    Arrays arrays([](const std::string& why) { throw Error(ErrorKind::invalid_argument, why); },
                  Staging::for_call(tensors, {}));
    auto work = c10::make_intrusive<TorchWork>(rank_, type, title, tensors, tensors, ++issued_);
    shoal::Work transfer = type == OpType::SEND ? comm_.isend(arrays.read(tensor), peer, tag)
                                                : comm_.irecv(arrays.write(tensor), peer, tag);
    work->follow(std::move(transfer), std::move(arrays));
    return remember(std::move(work));
  });
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return message(OpType::SEND, "shoal:send", tensors, destination, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  TORCH_CHECK_VALUE(source >= 0, "shoal: recv: there is no rank ", source);
  return message(OpType::RECV, "shoal:recv", tensors, source, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return message(OpType::RECVANYSOURCE, "shoal:recvAnySource", tensors, any_source, tag);
}

}  // namespace shoal::torch_binding
