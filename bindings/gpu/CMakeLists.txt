find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
set(includes ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)

# The tests link this to the emulated kernels too.
add_library(gpu_binding OBJECT module.cpp)
set_target_properties(gpu_binding PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(gpu_binding PRIVATE -O1)
target_include_directories(gpu_binding PRIVATE ${includes})
target_link_libraries(gpu_binding PRIVATE pybind11::headers Python::Module)

if(NOT shoal_has_cuda)
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/*.cu)
Python_add_library(_gpu_kernels MODULE WITH_SOABI ${sources})
set_target_properties(_gpu_kernels PROPERTIES CUDA_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
target_compile_options(_gpu_kernels PRIVATE
  -fmad=false --expt-relaxed-constexpr -Xptxas=--warn-on-spills -Xcompiler=-ffp-contract=off)
target_include_directories(_gpu_kernels PRIVATE ${includes})
target_link_libraries(_gpu_kernels PRIVATE gpu_binding)
install(TARGETS _gpu_kernels LIBRARY DESTINATION shoal)
