#include "transport/ucx/worker.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <sstream>

#include "base/clock.h"
#include "base/fail.h"

namespace shoal::ucx {
namespace {

constexpr unsigned message_id = 0;

// Each keeps some 50 MiB and 6 descriptors.
std::atomic<int> abandoned_workers = 0;

ucp_worker_h make_worker_within_limit(const Context& context) {
  if (context.has_rdma() && abandoned_workers >= Worker::most_abandoned) {
    fail(ErrorKind::system,
         "{} groups of this process have closed with an RDMA peer that never answered, and UCX "
         "cannot free their memory. Restart the process to use RDMA again.",
         abandoned_workers.load());
  }
  return context.make_worker();
}

// A datatype for bytes that UCX copies through the buffers that it has registered, and never
// registers itself. Pinning a user's pages would cost time for each new tensor, take them out of
// forked children on older kernels, and break the sharing of weights.
ucp_datatype_t copied_bytes() {
  using State = std::span<std::byte>;
  static const ucp_generic_dt_ops_t operations{
      [](void*, const void* data, std::size_t count) -> void* {
        return new State(static_cast<std::byte*>(const_cast<void*>(data)), count);
      },
      [](void*, void* data, std::size_t count) -> void* {
        return new State(static_cast<std::byte*>(data), count);
      },
      [](void* state) { return static_cast<State*>(state)->size(); },
      [](void* state, std::size_t offset, void* to, std::size_t room) {
        const State rest = static_cast<State*>(state)->subspan(offset);
        std::memcpy(to, rest.data(), std::min(room, rest.size()));
        return std::min(room, rest.size());
      },
      [](void* state, std::size_t offset, const void* from, std::size_t count) {
        std::memcpy(static_cast<State*>(state)->data() + offset, from, count);
        return UCS_OK;
      },
      [](void* state) { delete static_cast<State*>(state); }};
  static const ucp_datatype_t type = [] {
    const Library& api = Library::get();
    ucp_datatype_t made = 0;
    api.check(api.ucp_dt_create_generic(&operations, nullptr, &made), "make a datatype");
    return made;
  }();
  return type;
}

}  // namespace

Worker::Worker(const Route& route)
    : context_(Context::get(route)), handle_(make_worker_within_limit(*context_)) {
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                       UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
  // Otherwise UCX may hand a long message to the callback in fragments.
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.id = message_id;
  handler.arg = this;
  handler.cb = [](void* self, const void*, std::size_t, void* data, std::size_t bytes,
                  const ucp_am_recv_param_t*) {
    const auto* first = static_cast<const std::byte*>(data);
    static_cast<Worker*>(self)->messages_.emplace_back(first, first + bytes);
    return UCS_OK;
  };
  ucs_status_t status = api_.ucp_worker_set_am_recv_handler(handle_, &handler);
  if (status == UCS_OK) status = api_.ucp_worker_get_efd(handle_, &descriptor_);
  if (status != UCS_OK) api_.ucp_worker_destroy(handle_);
  api_.check(status, "set up its worker");
  fork_guard_.emplace(descriptor_);
}

Worker::~Worker() {
  std::vector<void*> requests;
  for (const auto& batch : batches_) {
    for (const Transfer& transfer : batch) {
      if (transfer.request == nullptr) continue;
      if (transfer.is_receive) api_.ucp_request_cancel(handle_, transfer.request);
      requests.push_back(transfer.request);
    }
  }
  for (const auto& [peer, messages] : unsent_) {
    for (const UnsentMessage& message : messages) requests.push_back(message.request);
  }
  ucp_request_param_t forced{};
  forced.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  forced.flags = UCP_EP_CLOSE_FLAG_FORCE;
  // UCX 1.13 aborts if it is made to close an RDMA connection that was never answered. A worker
  // with one is left as it is: with nobody to call progress(), it does nothing.
  bool must_abandon = false;
  for (const auto& [peer, connection] : connections_) {
    if (connection.endpoint == nullptr) continue;
    if (context_->has_rdma() && !connection.has_answered) {
      must_abandon = true;
      continue;
    }
    void* closing = api_.ucp_ep_close_nbx(connection.endpoint, &forced);
    if (UCS_PTR_IS_PTR(closing)) requests.push_back(closing);
  }
  // A receive that has begun cannot be cancelled, and ends with the worker.
  const auto give_up = deadline_after(Milliseconds(100));
  const auto finish = [&](void* request) {
    while (api_.ucp_request_check_status(request) == UCS_INPROGRESS && Clock::now() < give_up) {
      api_.ucp_worker_progress(handle_);
    }
    api_.ucp_request_free(request);
  };
  std::ranges::for_each(requests, finish);
  // UCX 1.13 aborts if its answer to a peer that has just connected is still unsent.
  const ucp_request_param_t plain{};
  while (Clock::now() < give_up) {
    void* flushing = api_.ucp_worker_flush_nbx(handle_, &plain);
    if (!UCS_PTR_IS_PTR(flushing)) break;
    finish(flushing);
  }
  fork_guard_.reset();
  if (must_abandon) ++abandoned_workers;
  must_abandon ? (void)new std::shared_ptr(context_) : api_.ucp_worker_destroy(handle_);
  if (registration_ != nullptr) api_.ucp_mem_unmap(context_->handle(), registration_);
}

std::string Worker::address() const {
  ucp_address_t* address = nullptr;
  std::size_t bytes = 0;
  api_.check(api_.ucp_worker_get_address(handle_, &address, &bytes), "give its address");
  std::string copy(reinterpret_cast<const char*>(address), bytes);
  api_.ucp_worker_release_address(handle_, address);
  return copy;
}

void Worker::connect(int peer, const std::string& address) {
  Connection& connection = connections_[peer] = {this, peer};
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = &connection;
  params.err_handler.cb = [](void* arg, ucp_ep_h, ucs_status_t status) {
    const auto& lost = *static_cast<Connection*>(arg);
    lost.worker->lose(lost.peer, status);
  };
  const ucs_status_t status = api_.ucp_ep_create(handle_, &params, &connection.endpoint);
  if (status == UCS_OK) return;
  connection.endpoint = nullptr;
  lose(peer, status);
}

// From a line such as "#   lane[0]:  1:tcp/eth0.0 md[1]  -> md[1]/tcp/sysdev[255] am am_bw#0".
std::string Worker::transport_to(int peer) const {
  ucp_ep_h endpoint = connections_.at(peer).endpoint;
  if (endpoint == nullptr) return "none";
  std::istringstream text(printed([&](FILE* file) { api_.ucp_ep_print_info(endpoint, file); }));
  for (std::string line; std::getline(text, line);) {
    const std::size_t lane = line.find("lane[");
    if (lane == std::string::npos || !(line + ' ').contains(" am ")) continue;
    std::string label;
    std::string resource;
    std::istringstream(line.substr(lane)) >> label >> resource;
    const std::size_t first = resource.find(':') + 1;
    return resource.substr(first, resource.rfind('.') - first);
  }
  return "none";
}

void Worker::pin(std::span<std::byte> memory) {
  if (!context_->has_rdma()) return;
  if (registration_ != nullptr) {
    api_.ucp_mem_unmap(context_->handle(), std::exchange(registration_, nullptr));
  }
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = memory.data();
  params.length = memory.size();
  api_.check(api_.ucp_mem_map(context_->handle(), &params, &registration_), "register memory");
  pinned_ = memory;
}

ucp_request_param_t Worker::params_for(std::span<const std::byte> memory) const {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  if (!context_->has_rdma()) return params;
  if (memory.data() >= pinned_.data() && memory.data() < pinned_.data() + pinned_.size()) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    params.memh = registration_;
  } else {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    params.datatype = copied_bytes();
  }
  return params;
}

void Worker::send(int batch, int peer, std::uint64_t tag, std::span<const std::byte> data,
                  bool acknowledged) {
  ucp_ep_h endpoint = connections_.at(peer).endpoint;
  const ucp_request_param_t params = params_for(data);
  const auto start = acknowledged ? api_.ucp_tag_send_sync_nbx : api_.ucp_tag_send_nbx;
  track(batch, peer, false,
        endpoint == nullptr ? UCS_STATUS_PTR(UCS_ERR_UNREACHABLE)
                            : start(endpoint, data.data(), data.size(), tag, &params));
}

void Worker::receive(int batch, int peer, std::uint64_t tag, std::span<std::byte> room) {
  const ucp_request_param_t params = params_for(room);
  track(batch, peer, true,
        api_.ucp_tag_recv_nbx(handle_, room.data(), room.size(), tag, ~ucp_tag_t{0}, &params));
}

void Worker::track(int batch, int peer, bool is_receive, void* result) {
  if (result == nullptr) return;
  if (UCS_PTR_IS_ERR(result)) {
    lose(peer, UCS_PTR_STATUS(result));
    result = nullptr;
  }
  batches_[batch].push_back({result, peer, is_receive});
  ++transfers_;
}

bool Worker::is_done(int batch) {
  for (auto& transfers = batches_[batch]; !transfers.empty(); transfers.pop_back(), --transfers_) {
    Transfer& last = transfers.back();
    if (last.request == nullptr) return false;
    const ucs_status_t status = api_.ucp_request_check_status(last.request);
    if (status == UCS_INPROGRESS) return false;
    api_.ucp_request_free(std::exchange(last.request, nullptr));
    if (status != UCS_OK) {
      lose(last.peer, status);
      return false;
    }
  }
  return true;
}

std::vector<int> Worker::peers_in(int batch) const {
  std::vector<int> peers;
  for (const Transfer& transfer : batches_[batch]) {
    if (transfer.request == nullptr || api_.ucp_request_check_status(transfer.request) != UCS_OK) {
      peers.push_back(transfer.peer);
    }
  }
  return peers;
}

void Worker::post(int peer, Bytes message) {
  ucp_ep_h endpoint = connections_.at(peer).endpoint;
  if (endpoint == nullptr) return;
  ucp_request_param_t params = params_for(message);
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_AM_SEND_FLAG_EAGER;
  void* result = api_.ucp_am_send_nbx(endpoint, message_id, nullptr, 0, message.data(),
                                      message.size(), &params);
  if (UCS_PTR_IS_ERR(result)) lose(peer, UCS_PTR_STATUS(result));
  if (UCS_PTR_IS_PTR(result)) unsent_[peer].push_back({result, std::move(message)});
}

std::size_t Worker::unsent_messages(int peer) const {
  const auto found = unsent_.find(peer);
  return found == unsent_.end() ? 0 : found->second.size();
}

void Worker::release_sent_messages() {
  for (auto& [peer, messages] : unsent_) {
    while (!messages.empty() &&
           api_.ucp_request_check_status(messages[0].request) != UCS_INPROGRESS) {
      api_.ucp_request_free(messages[0].request);
      messages.pop_front();
    }
  }
  std::erase_if(unsent_, [](const auto& entry) { return entry.second.empty(); });
}

bool Worker::progress() {
  const bool any = api_.ucp_worker_progress(handle_) != 0;
  release_sent_messages();
  return any || !losses_.empty();
}

void Worker::lose(int peer, ucs_status_t status) {
  losses_.push_back({peer, api_.explain(status)});
}

bool Worker::arm() const {
  return api_.ucp_worker_arm(handle_) != UCS_ERR_BUSY;
}

}  // namespace shoal::ucx
