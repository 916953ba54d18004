#include "shoal/shared_buffer.h"

#include <new>

#include "transport/shm/heap.h"

namespace shoal {

SharedBuffer::SharedBuffer(std::size_t bytes) : size_(bytes) {
  if (bytes >= shm::smallest_shared_buffer) {
    data_ = {shm::Heap::mine().allocate(bytes), Release{true}};
  } else {
    void* data = operator new(bytes, std::align_val_t{cache_line});
    data_ = {static_cast<std::byte*>(data), Release{false}};
  }
}

void SharedBuffer::Release::operator()(std::byte* data) const {
  if (on_heap) {
    shm::Heap::mine().release(data);
  } else {
    operator delete(data, std::align_val_t{cache_line});
  }
}

}  // namespace shoal
