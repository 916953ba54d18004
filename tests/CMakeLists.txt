find_package(GTest REQUIRED)

# One program per folder.
foreach(layer host kernels transport rendezvous collectives training inference rdma)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  add_executable(${layer}_test ${sources})
  group_sources_by_layer(${layer}_test)
  target_include_directories(${layer}_test PRIVATE ${PROJECT_SOURCE_DIR}/src .)
  target_link_libraries(${layer}_test
    PRIVATE shoal hwy::hwy GTest::gmock GTest::gtest_main)
  if(NOT layer STREQUAL "rdma")
    add_test(NAME ${layer} COMMAND ${layer}_test)
    set_tests_properties(${layer} PROPERTIES TIMEOUT 900)
  endif()
endforeach()

# The same tests again, with the ranks dealt to uneven nodes that are joined by UCX.
foreach(layer collectives training)
  add_test(NAME ${layer}-across-nodes COMMAND ${layer}_test
    --gtest_filter=-Sizes.Counts*:Sizes.ManyRanks:LongCalls.*:*Cluster*)
  set_tests_properties(${layer}-across-nodes PROPERTIES
    TIMEOUT 900 ENVIRONMENT SHOAL_SPLIT=0,1,0,2,1,0,3,0,2)
endforeach()

# The long suites run those programs on another kind of machine. A preset chooses one by its label.
option(SHOAL_LONG_TESTS "Enable the tests that have the label `long`" OFF)
add_test(NAME rdma WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMAND bash tests/rdma/guest.sh build/guest tests/rdma/suite.sh ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME confined COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/machines/confine.sh ${PROJECT_BINARY_DIR})
foreach(suite rdma confined)
  set_tests_properties(${suite} PROPERTIES
    LABELS "long;${suite}" TIMEOUT 7200 DISABLED $<NOT:$<BOOL:${SHOAL_LONG_TESTS}>>)
endforeach()

# The kernels start no threads.
if(SHOAL_SANITIZE STREQUAL "thread")
  set_target_properties(kernels_test PROPERTIES EXCLUDE_FROM_ALL ON)
  set_tests_properties(kernels PROPERTIES DISABLED ON)
endif()

# The simulated accelerator, which tests/accelerator/simulator.py loads.
if(SHOAL_BUILD_TORCH)
  add_library(simulator MODULE accelerator/simulator.cpp)
  target_compile_options(simulator PRIVATE -O0)
  target_include_directories(simulator SYSTEM PRIVATE $<TARGET_PROPERTY:_torch,INCLUDE_DIRECTORIES>)
  target_link_directories(simulator PRIVATE $<TARGET_PROPERTY:_torch,LINK_DIRECTORIES>)
  target_link_libraries(simulator PRIVATE c10 torch_cpu)
endif()

# The emulated GPU starts no threads either.
if(NOT SHOAL_SANITIZE STREQUAL "thread")
  add_subdirectory(gpu)
endif()
