find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# Not the copy among torch's headers: this module needs no torch, and shares no type with that one.
find_package(pybind11 CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_core MODULE WITH_SOABI ${sources})
set_target_properties(_core PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")
target_compile_options(_core PRIVATE -O2)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src ${UCX_INCLUDE_DIR})
target_link_libraries(_core PRIVATE shoal pybind11::headers)
install(TARGETS _core LIBRARY DESTINATION shoal)
