# A project of its own, which finds an installed anymask. scripts/check-packages builds it outside the checkout.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(anymask 0.1 REQUIRED)
add_executable(packed_documents packed_documents.cpp)
target_link_libraries(packed_documents PRIVATE anymask::anymask)
