add_library(anymask STATIC
  core/check.cpp core/executor.cpp core/gpu.cpp core/tensor.cpp
  mask/algebra.cpp mask/constructors.cpp mask/grid_constructors.cpp mask/node.cpp mask/packed.cpp
  plan/direct_mask.cpp plan/granularity.cpp plan/layout.cpp plan/lists.cpp plan/lowering.cpp plan/patches.cpp
  attention/backend.cpp attention/gather.cpp attention/gather_backward.cpp attention/gather_parts.cpp
  attention/stream_k.cpp
  gpu/backend.cpp cpu/backend.cpp
  api/attention.cpp api/bias_sums.cpp api/dispatch.cpp api/explain.cpp api/paged.cpp api/plan.cpp api/staging.cpp
  api/validate.cpp api/weights.cpp)
add_library(anymask::anymask ALIAS anymask)
target_compile_features(anymask PUBLIC cxx_std_20)
target_include_directories(anymask PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

# What the library's own sources, its binding and its tests are compiled with.
add_library(anymask_internal INTERFACE)
target_include_directories(anymask_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(anymask_internal INTERFACE ANYMASK_WITH_CUDA=$<BOOL:${ANYMASK_WITH_CUDA}>)
target_compile_options(anymask_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${ANYMASK_STRICT}>:-Werror>>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr $<$<BOOL:${ANYMASK_STRICT}>:-Werror=all-warnings>>)
target_link_libraries(anymask PRIVATE $<BUILD_INTERFACE:anymask_internal>)

find_package(OpenMP COMPONENTS CXX)
set(ANYMASK_WITH_OPENMP ${OpenMP_CXX_FOUND} PARENT_SCOPE) # for the installed package
if(OpenMP_CXX_FOUND)
  target_link_libraries(anymask PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "anymask found no OpenMP, so the CPU back end will use one thread")
endif()

# These hold passes that run on either device; see core/for_each.h.
set(passes
  core/copy.cpp
  plan/classify_supertiles.cpp plan/classify_tiles.cpp plan/order_work.cpp plan/planner.cpp plan/prepare_kinds.cpp
  plan/tag_tokens.cpp
  attention/backward_preprocess.cpp attention/bias_gradients.cpp attention/bias_tables.cpp
  attention/gather_passes.cpp attention/invert_lists.cpp attention/paged_kv.cpp attention/shared_prefix.cpp attention/split_kv.cpp attention/unite_lists.cpp
  ops/slice_mask.cpp ops/gather_scatter.cpp ops/sample_tokens.cpp
  ops/append.cpp ops/formats.cpp ops/inspect.cpp ops/merge.cpp)
if(ANYMASK_WITH_CUDA)
  # nvcc takes longer over their headers than over their code, so it gets them as one source.
  list(APPEND passes gpu/common/backward_schedule.cu)
  list(JOIN passes "\"\n#include \"" includes)
  set(passes ${CMAKE_CURRENT_BINARY_DIR}/passes.cu)
  file(CONFIGURE OUTPUT ${passes} CONTENT "#include \"${includes}\"\n")
  set_source_files_properties(${passes} PROPERTIES COMPILE_OPTIONS ${ANYMASK_COMMON_CODE})
endif()
target_sources(anymask PRIVATE ${passes})

# Compiles one source, with flags of its own, into the library.
function(add_object name source)
  add_library(${name} OBJECT ${source})
  target_link_libraries(${name} PRIVATE anymask_internal)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(anymask PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_instruction_set name)
  add_object(anymask_${name} cpu/kernels.cpp -DANYMASK_ISA=${name} -DANYMASK_ISA_NAME="${name}"
              -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(anymask PRIVATE ANYMASK_X86=1)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/kernels.cmake)
