include(cmake/require_toolchain.cmake)
cmake_minimum_required(VERSION 4.4)
project(shoal VERSION 0.1.0 LANGUAGES CXX)

option(SHOAL_BUILD_TESTS "Build the C++ tests" OFF)
option(SHOAL_BUILD_BENCHMARKS "Build the C++ benchmarks" OFF)
option(SHOAL_BUILD_TORCH "Build the torch.distributed backend" OFF)
set(SHOAL_BUILD_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if there is nvcc")
set(SHOAL_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
require_compiler()

# Contraction would let the compiler round differently on each CPU.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")
if(SHOAL_SANITIZE)
  add_compile_options(-fsanitize=${SHOAL_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SHOAL_SANITIZE})
  # The fences order futex wake-ups, which TSan need not follow.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

find_package(hwy REQUIRED)
find_package(Threads REQUIRED)
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
# Only the headers of these two. UCX is loaded when a group first spans nodes, and PMIx is the
# launcher's own.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h REQUIRED)
find_path(PMIX_INCLUDE_DIR pmix.h PATH_SUFFIXES pmix
  PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include REQUIRED)

include(cmake/unity.cmake)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(shoal SHARED ${sources})
file(GLOB public_headers CONFIGURE_DEPENDS include/shoal/*.h)
target_sources(shoal PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
add_library(shoal::shoal ALIAS shoal)
group_sources_by_layer(shoal)
# The public headers ask no more of a program than C++20.
target_compile_features(shoal PUBLIC cxx_std_20)
target_compile_definitions(shoal PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")
target_compile_options(shoal PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
target_link_options(shoal PRIVATE LINKER:-Bsymbolic-functions)
# The wheel's own hwloc must not be mixed with that of an MPI in the same process.
target_link_options(shoal PRIVATE LINKER:--exclude-libs,libhwloc.a)
target_include_directories(shoal PRIVATE src)
target_include_directories(shoal SYSTEM
  PRIVATE ${HWLOC_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR} ${UCX_INCLUDE_DIR} ${PMIX_INCLUDE_DIR})
target_link_libraries(shoal
  PRIVATE hwy::hwy Threads::Threads ${HWLOC_LIBRARY} ${CMAKE_DL_LIBS})

if(SKBUILD)
  install(TARGETS shoal LIBRARY DESTINATION shoal)
  add_subdirectory(bindings/core)
endif()
include(cmake/install.cmake)

if(SHOAL_BUILD_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(SKBUILD AND SHOAL_BUILD_TORCH)
  if(SHOAL_BUILD_CUDA)
    include(cmake/cuda.cmake)
  endif()
  add_subdirectory(bindings/gpu)
endif()
if(SHOAL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SHOAL_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
