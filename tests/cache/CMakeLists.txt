add_executable(cache_peer peer.cpp)
target_link_libraries(cache_peer PRIVATE Ferry::ferry Threads::Threads)

add_library(other_file_system SHARED other_file_system.c)
add_library(bad_disk SHARED bad_disk.c)
target_link_libraries(bad_disk PRIVATE ${CMAKE_DL_LIBS})
