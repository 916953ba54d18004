#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "host/ucx_facts.h"
#include "transport/ucx/route.h"

namespace shoal::ucx {

// clang-format off
#define SHOAL_UCX_FUNCTIONS(each) \
  each(ucp_am_send_nbx) each(ucp_cleanup) each(ucp_config_read) each(ucp_config_release) \
  each(ucp_context_print_info) each(ucp_dt_create_generic) each(ucp_ep_close_nbx) \
  each(ucp_ep_create) each(ucp_ep_print_info) each(ucp_get_version_string) each(ucp_init_version) \
  each(ucp_mem_map) each(ucp_mem_unmap) each(ucp_request_cancel) each(ucp_request_check_status) \
  each(ucp_request_free) each(ucp_tag_recv_nbx) each(ucp_tag_send_nbx) each(ucp_tag_send_sync_nbx) \
  each(ucp_worker_arm) each(ucp_worker_create) each(ucp_worker_destroy) \
  each(ucp_worker_flush_nbx) \
  each(ucp_worker_get_address) each(ucp_worker_get_efd) each(ucp_worker_progress) \
  each(ucp_worker_release_address) each(ucp_worker_set_am_recv_handler) \
  each(ucs_log_push_handler) each(ucs_status_string)
// clang-format on

// UCX, loaded on first use, so that a job on one node does not need it.
struct Library {
  // Throws if it cannot be loaded.
  static const Library& get();

  // In words, with the error that UCX has logged on this thread since the last call, if any.
  [[nodiscard]] std::string explain(ucs_status_t status) const;

  // `action` completes "UCX cannot ...".
  void check(ucs_status_t status, const char* action) const;

#define SHOAL_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  SHOAL_UCX_FUNCTIONS(SHOAL_DECLARE)
#undef SHOAL_DECLARE
};

// What UCX's print functions write.
std::string printed(const std::function<void(FILE*)>& print);

// UCX, set up for a route. The groups of a process share it.
class Context {
 public:
  static std::shared_ptr<const Context> get(const Route& route);

  explicit Context(const Route& route);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] ucp_context_h handle() const { return handle_; }
  [[nodiscard]] bool has_rdma() const { return has_rdma_; }

  [[nodiscard]] ucp_worker_h make_worker() const;

 private:
  Route route_;
  ucp_context_h handle_;
  bool has_rdma_;
};

host::UcxFacts survey();

}  // namespace shoal::ucx
