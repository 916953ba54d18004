# Enables the CUDA language if this machine can compile it, and sets shoal_has_cuda.

# nvcc takes no GCC above 15, so it gets a host compiler of its own.
if(NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12 g++-11)
endif()
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT (CMAKE_CUDA_HOST_COMPILER OR DEFINED ENV{CUDAHOSTCXX}))
  set(needs "nvcc of CUDA 12 or later, and one of g++-11 to g++-15 or a compiler in CUDAHOSTCXX")
  if(SHOAL_BUILD_CUDA STREQUAL "AUTO")
    message(STATUS "The CUDA kernels are not compiled. They need ${needs}.")
    return()
  endif()
  message(FATAL_ERROR "SHOAL_BUILD_CUDA needs ${needs}.")
endif()

# Newer cards compile the PTX.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "nvcc")
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# The host compiler's older C++ library must not be the one that is linked.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES INCLUDE REGEX "^${CUDAToolkit_LIBRARY_ROOT}")
set(shoal_has_cuda ON)
