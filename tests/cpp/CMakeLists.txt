include(FetchContent)
FetchContent_Declare(GTest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)
include(GoogleTest)

add_executable(anymask_tests attention_test.cpp elements_test.cpp layout_test.cpp plan_test.cpp stream_k_test.cpp
                             lists_test.cpp lowering_test.cpp raster_order_test.cpp released_test.cpp
                             tile_map_test.cpp)
target_link_libraries(anymask_tests PRIVATE anymask anymask_internal GTest::gtest_main)
if(ANYMASK_WITH_CUDA)
  target_sources(anymask_tests PRIVATE async_copy_test.cu gpu_api_test.cu tma_test.cu variants_test.cu wgmma_test.cu)
  set_source_files_properties(tma_test.cu wgmma_test.cu PROPERTIES COMPILE_OPTIONS ${ANYMASK_HOPPER_CODE})
  set_source_files_properties(gpu_api_test.cu variants_test.cu PROPERTIES COMPILE_OPTIONS ${ANYMASK_COMMON_CODE})
  set_source_files_properties(async_copy_test.cu PROPERTIES COMPILE_OPTIONS 
                              "-gencode=arch=compute_75,code=sm_75;-gencode=arch=compute_80,code=compute_80")
  target_link_libraries(anymask_tests PRIVATE CUDA::cudart_static)
endif()
gtest_discover_tests(anymask_tests DISCOVERY_MODE PRE_TEST)

add_executable(packed_documents ${PROJECT_SOURCE_DIR}/examples/packed_documents.cpp)
target_link_libraries(packed_documents PRIVATE anymask::anymask)
add_test(NAME Example.PackedDocuments COMMAND packed_documents)
set_tests_properties(Example.PackedDocuments PROPERTIES PASS_REGULAR_EXPRESSION "gives 2 3 4 5 100 150")

# The program that opens the C++ page, and what the page says that it prints.
set(page ${PROJECT_SOURCE_DIR}/docs/cpp.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]*)```\n\n```text\n([^`]*)\n```" unused "${text}")
file(CONFIGURE OUTPUT first_snippet.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)
add_executable(first_snippet ${CMAKE_CURRENT_BINARY_DIR}/first_snippet.cpp)
target_link_libraries(first_snippet PRIVATE anymask::anymask)
add_test(NAME Docs.FirstSnippet COMMAND first_snippet)
set_tests_properties(Docs.FirstSnippet PROPERTIES PASS_REGULAR_EXPRESSION "^${CMAKE_MATCH_2}")
