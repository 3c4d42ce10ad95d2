cmake_minimum_required(VERSION 3.25)
project(train LANGUAGES CXX)

find_package(fulmen REQUIRED)

add_executable(train main.cpp)
target_link_libraries(train PRIVATE fulmen::fulmen)
# Nearly all of the compile time goes to these headers. List more of LibTorch's as you use them.
target_precompile_headers(train PRIVATE <fulmen/fulmen.h> <torch/nn/modules/linear.h>)
