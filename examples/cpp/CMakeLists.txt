cmake_minimum_required(VERSION 3.22)
project(fit_line LANGUAGES CXX)

find_package(MPI REQUIRED)
find_package(shoal 0.1 REQUIRED)

add_executable(fit_line fit_line.cpp)
target_link_libraries(fit_line PRIVATE shoal::shoal MPI::MPI_CXX)
