find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# torch's own CMake package would demand a CUDA toolkit, which the CPU backend has no use for.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; t = m.distribution('torch'); print(t.locate_file('torch'), t.version, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 torch_dir)
list(GET torch_facts 1 torch_version)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_torch MODULE WITH_SOABI ${sources})
# Parsing torch's headers is most of the work, so it is done once.
set_target_properties(_torch PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")
target_compile_options(_torch PRIVATE -O2)
# Backend::gather_into_tensor is an override in only some versions of torch.
target_compile_options(_torch PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-inconsistent-missing-override>)
# Another torch must cause a rebuild, and its headers may be older than what was built last.
target_compile_definitions(_torch PRIVATE SHOAL_TORCH_VERSION="${torch_version}")
target_include_directories(_torch PRIVATE . ${PROJECT_SOURCE_DIR}/src)
# The pybind11 among these headers is the one whose types torch's Python objects have.
target_include_directories(_torch SYSTEM PRIVATE ${torch_dir}/include)
target_link_directories(_torch PRIVATE ${torch_dir}/lib)
target_link_libraries(_torch PRIVATE shoal c10 torch_cpu torch_python)
install(TARGETS _torch LIBRARY DESTINATION shoal)

file(CONFIGURE OUTPUT _build.py CONTENT "TORCH_VERSION = \"${torch_version}\"\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION shoal)
