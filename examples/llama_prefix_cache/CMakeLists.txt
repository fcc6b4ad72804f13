# cmake -S examples/llama_prefix_cache -B build/llama -DCMAKE_PREFIX_PATH="FERRY_PREFIX;LLAMA_PREFIX"
cmake_minimum_required(VERSION 3.20)
project(llama_prefix_cache LANGUAGES C CXX)

find_package(Ferry REQUIRED)
find_package(llama REQUIRED)

add_executable(llama_prefix_cache main.cpp)
target_compile_options(llama_prefix_cache PRIVATE -Wall -Wextra)
target_link_libraries(llama_prefix_cache PRIVATE Ferry::ferry llama)
