#include "rendezvous/launch/slurm.h"

#include <cstdio>
#include <sstream>

namespace shoal::launch {

std::string first_host(std::string_view node_list) {
  std::string host;
  bool is_in_brackets = false;
  bool is_past_first_number = false;
  for (const char letter : node_list) {
    if (letter == '[' || letter == ']') {
      is_in_brackets = letter == '[';
      is_past_first_number = false;
    } else if (is_in_brackets && (letter == ',' || letter == '-')) {
      is_past_first_number = true;
    } else if (letter == ',') {
      break;
    } else if (!is_past_first_number) {
      host += letter;
    }
  }
  return host;
}

std::optional<int> tasks_on_node(const std::string& counts, int node) {
  std::istringstream list(counts);
  for (std::string item; std::getline(list, item, ',');) {
    int tasks = 0;
    int nodes = 1;
    if (std::sscanf(item.c_str(), "%9d(x%9d)", &tasks, &nodes) < 1 || tasks < 1 || nodes < 1) break;
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return std::nullopt;
}

}  // namespace shoal::launch
