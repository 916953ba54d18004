# The C++ package: the library, its headers and what find_package(shoal) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(component COMPONENT cpp)
if(SKBUILD)
  # A wheel leaves it out, and can hold no symbolic link. `cmake --install --component cpp` works.
  list(APPEND component EXCLUDE_FROM_ALL)
else()
  set_target_properties(shoal PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shoal)
install(TARGETS shoal EXPORT shoal LIBRARY ${component} FILE_SET HEADERS ${component})
install(EXPORT shoal FILE shoal-config.cmake NAMESPACE shoal:: DESTINATION ${package_dir}
  ${component})
write_basic_package_version_file(shoal-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/shoal-config-version.cmake DESTINATION ${package_dir}
  ${component})
