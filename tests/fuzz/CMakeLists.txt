# A project of its own, since libFuzzer needs Clang. The layers that parse are compiled again with
# coverage and sanitizers. The kernels come from the usual build's library.
cmake_minimum_required(VERSION 4.4)
project(shoal_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(root ${PROJECT_SOURCE_DIR}/../..)
file(READ ${root}/CMakeLists.txt main_project)
string(REGEX MATCH "project\\(shoal VERSION ([0-9.]+)" main_project "${main_project}")
set(SHOAL_VERSION ${CMAKE_MATCH_1})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp
  ${root}/src/base/*.cpp ${root}/src/host/*.cpp ${root}/src/rendezvous/*.cpp ${root}/src/transport/*.cpp)
add_executable(fuzz ${sources} ${root}/bindings/core/arrays/layout.cpp
  ${root}/src/kernels/copy/strided.cpp
  ${root}/src/collectives/form_group.cpp ${root}/src/collectives/p2p/mailbox.cpp)
include(${root}/cmake/unity.cmake)
group_sources_by_layer(fuzz)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
target_compile_options(fuzz PRIVATE ${sanitizers} -gline-tables-only)
target_compile_definitions(fuzz PRIVATE SHOAL_VERSION="${SHOAL_VERSION}" _GLIBCXX_ASSERTIONS)
target_include_directories(fuzz PRIVATE ${root}/include ${root}/src ${root}/bindings)
find_path(PMIX_INCLUDE_DIR pmix.h PATH_SUFFIXES pmix
  PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include REQUIRED)
target_include_directories(fuzz SYSTEM PRIVATE ${PMIX_INCLUDE_DIR})
target_link_options(fuzz PRIVATE ${sanitizers})
target_link_libraries(fuzz PRIVATE hwloc ${root}/build/python/libshoal.so)
