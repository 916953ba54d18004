#pragma once

#include <cstddef>

namespace shoal::torch_binding {

// Makes torch keep up to `bytes` of freed CPU tensors' memory for new ones.
void keep_freed_memory(std::size_t bytes);

// Gives what is kept now, and what malloc keeps, back to the system.
void release_freed_memory();

// The same, if the user has asked to keep none. malloc would keep holes where gradients were.
void release_unwanted_memory();

}  // namespace shoal::torch_binding
