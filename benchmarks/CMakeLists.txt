set(SHOAL_PEERS_DIR ${PROJECT_SOURCE_DIR}/build/peers CACHE PATH
  "Holds the installations openmpi/ and mpich/")

# One program per MPI, since their headers differ. FindMPI can hold only one at a time.
file(GLOB headers CONFIGURE_DEPENDS ${SHOAL_PEERS_DIR}/*/include/mpi.h)
if(NOT headers)
  message(FATAL_ERROR "There is no MPI in ${SHOAL_PEERS_DIR}. `make bench` installs two.")
endif()
foreach(header ${headers})
  cmake_path(GET header PARENT_PATH includes)
  cmake_path(GET includes PARENT_PATH prefix)
  cmake_path(GET prefix FILENAME mpi)
  add_executable(against_${mpi} mpi/main.cpp mpi/contenders.cpp mpi/workload.cpp)
  set_target_properties(against_${mpi} PROPERTIES UNITY_BUILD ON)
  target_compile_definitions(against_${mpi} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_include_directories(against_${mpi} SYSTEM PRIVATE ${includes})
  target_link_directories(against_${mpi} PRIVATE ${prefix}/lib)
  target_link_libraries(against_${mpi} PRIVATE shoal fmt::fmt mpi)
endforeach()
