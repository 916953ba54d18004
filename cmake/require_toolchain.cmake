# Stops at once on a CMake or a compiler that is too old, and says how to get another. An old CMake
# reads this file, so it uses nothing new.

function(refuse_as_too_old what)
  file(READ ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/getting_gcc.txt advice)
  # CMake would wrap lines that are not indented.
  string(REPLACE "\n" "\n " advice " ${advice}")
  message(FATAL_ERROR "${what} is too old.\n${advice}")
endfunction()

# To be called after project().
function(require_compiler)
  include(CheckCXXSourceCompiles)
  # Clang uses some GCC's library, so the library's version is the one that counts.
  check_cxx_source_compiles([[
    #include <version>
    static_assert(_GLIBCXX_RELEASE >= 16);
    int main() {}
  ]] has_gcc_16)
  if(NOT has_gcc_16)
    # So that the next run in this folder reads CXX again.
    unset(has_gcc_16 CACHE)
    set(compiler ${CMAKE_CXX_COMPILER})
    unset(CMAKE_CXX_COMPILER CACHE)
    file(REMOVE_RECURSE ${CMAKE_BINARY_DIR}/CMakeFiles/${CMAKE_VERSION})
    refuse_as_too_old(${compiler})
  endif()
endfunction()

if(CMAKE_VERSION VERSION_LESS 4.4)
  refuse_as_too_old("CMake ${CMAKE_VERSION}")
endif()
