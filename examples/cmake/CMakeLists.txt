cmake_minimum_required(VERSION 3.16)
project(rows C CXX)

add_library(rows SHARED src/softmax.c src/reduce.cpp)
target_include_directories(rows PUBLIC include)
target_link_libraries(rows PRIVATE m)
