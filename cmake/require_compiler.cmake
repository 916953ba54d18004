# Stops at once on a compiler that is too old, and says how to get another.

include(CheckCXXSourceCompiles)
# Clang uses some GCC's library, so the library's version is the one that counts.
check_cxx_source_compiles([[
  #include <version>
  static_assert(_GLIBCXX_RELEASE >= 16);
  int main() {}
]] SHOAL_HAS_GCC_16)
if(NOT SHOAL_HAS_GCC_16)
  unset(SHOAL_HAS_GCC_16 CACHE)
  file(READ ${CMAKE_CURRENT_LIST_DIR}/getting_gcc.txt advice)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is too old.\n${advice}")
endif()
