# A user's project. HOW says where Ferry comes from.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES C CXX)

if(HOW STREQUAL "add_subdirectory")
  add_subdirectory(${SOURCE} ferry)
elseif(HOW STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(Ferry GIT_REPOSITORY file://${SOURCE} GIT_TAG ${COMMIT})
  FetchContent_MakeAvailable(Ferry)
else()
  find_package(Ferry 1.0 REQUIRED)
endif()

add_executable(linked main.cpp)
target_link_libraries(linked PRIVATE Ferry::ferry)

add_executable(loaded ${SOURCE}/examples/dlopen_host.c)
target_link_libraries(loaded PRIVATE Ferry::loader)

add_executable(loaded_cpp main.cpp)
target_link_libraries(loaded_cpp PRIVATE Ferry::loader)
