add_library(emulated_kernels STATIC emulator/emulator.cpp emulator/kernels.cpp)
set_target_properties(emulated_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
# The emulator comes first, for its kernels/gpu/platform.cuh.
target_include_directories(emulated_kernels
  PUBLIC emulator ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include ..)
# A device faults on an access that is not aligned.
target_compile_options(emulated_kernels PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas
  -fsanitize=alignment -fsanitize-undefined-trap-on-error)

add_executable(gpu_test emulated_test.cpp)
target_compile_options(gpu_test PRIVATE -O1)
target_link_libraries(gpu_test PRIVATE emulated_kernels shoal hwy::hwy GTest::gtest_main)
add_test(NAME gpu COMMAND gpu_test)
set_tests_properties(gpu PROPERTIES TIMEOUT 900)

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(emulated_module MODULE $<TARGET_OBJECTS:gpu_binding>)
  target_link_libraries(emulated_module PRIVATE emulated_kernels)
endif()
