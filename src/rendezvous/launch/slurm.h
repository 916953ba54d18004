#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shoal::launch {

// Of a list such as "rack[1-2]-node[007-010,15],login".
std::string first_host(std::string_view node_list);

// What a list such as "4(x2),3" gives the node with that index.
std::optional<int> tasks_on_node(const std::string& counts, int node);

}  // namespace shoal::launch
