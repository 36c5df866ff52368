# Builds the GPU kernels: one source for each table of variants, element type and architecture, so that they compile in
# parallel. It also writes gpu::kernels(), which lists them in the order in which they are added here.
set(dtype_BFloat16 kBFloat16)
set(dtype_Float16 kFloat16)
set(dtype_Float8 kFloat8E4M3)

function(add_gpu_object name source)
  add_object(anymask_${name} ${source} --use_fast_math ${ARGN})
  if(ANYMASK_STRICT)
    set_target_properties(anymask_${name} PROPERTIES
                          CUDA_COMPILER_LAUNCHER "bash;${PROJECT_SOURCE_DIR}/cmake/refuse_slow_wgmma.sh")
  endif()
endfunction()

# The variants in `table` of `kernel`, which is in gpu/<folder>/<pass>.cuh. Further arguments go to nvcc.
macro(add_kernels folder pass kernel table element arch)
  set(family ${folder}_${pass})
  if(${arch} EQUAL 75)
    set(family sm75_${pass})
  endif()
  set(name ${family}_${element})
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "#include \"gpu/${folder}/${pass}.cuh\"
namespace anymask::gpu {
void add_${name}(std::vector<Kernel>& all) {
  instantiate<${folder}::${kernel}Kernel, ${folder}::k${table}Variants, ${element}, ${arch}>(
      all, \"${family}\", DType::${dtype_${element}});
}
}
")
  add_gpu_object(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu ${ARGN})
  string(APPEND declarations "void add_${name}(std::vector<Kernel>& all);\n")
  string(APPEND calls "    add_${name}(all);\n")
endmacro()

macro(add_passes folder element arch)
  add_kernels(${folder} backward Backward Backward ${element} ${arch} ${ARGN})
  add_kernels(${folder} decode Decode Decode ${element} ${arch} ${ARGN})
  add_kernels(${folder} forward Forward Forward ${element} ${arch} ${ARGN})
  if(${folder} STREQUAL sm80)
    add_kernels(sm80 key_weights KeyWeights ScoresOnly ${element} ${arch} ${ARGN})
    add_kernels(sm80 renormalise Renormalise ScoresOnly ${element} ${arch} ${ARGN})
    add_kernels(sm80 gather_weights GatherWeights Gather ${element} ${arch} ${ARGN})
    add_kernels(sm80 gather_renormalise GatherRenormalise Gather ${element} ${arch} ${ARGN})
    add_kernels(sm80 gather_backward GatherBackward Gather ${element} ${arch} ${ARGN})
    add_kernels(sm80 gather_forward GatherForward Gather ${element} ${arch} ${ARGN})
  else()
    add_kernels(sm90 gather_by_keys GatherByKeys GatherByKeys ${element} ${arch} ${ARGN})
    foreach(pass Forward Mla Backward Weights)
      string(TOLOWER gather_${pass} file)
      add_kernels(sm90 ${file} Gather${pass} Gather${pass} ${element} ${arch} ${ARGN})
    endforeach()
  endif()
endmacro()

if(ANYMASK_WITH_HOPPER)
  set(no_spills ${ANYMASK_HOPPER_CODE} -Xptxas=--warn-on-spills)
  add_passes(sm90 BFloat16 90 ${no_spills})
  add_passes(sm90 Float16 90 ${no_spills})
  add_kernels(sm90 forward Forward Float8Forward Float8 90 ${no_spills})
  add_kernels(sm80 decode Decode Decode Float8 90 ${ANYMASK_HOPPER_CODE})
  add_gpu_object(pdl_passes gpu/common/pdl_passes.cu ${no_spills})
endif()
if(ANYMASK_WITH_LATER)
  add_passes(sm80 BFloat16 80 ${ANYMASK_LATER_CODE})
  add_passes(sm80 Float16 80 ${ANYMASK_LATER_CODE})
endif()
if(ANYMASK_WITH_TURING)
  add_passes(sm80 Float16 75 ${ANYMASK_TURING_CODE})
endif()
if(ANYMASK_WITH_CUDA)
  target_link_libraries(anymask PRIVATE CUDA::cudart_static)
  target_sources(anymask PRIVATE gpu/ptx/tensor_map.cpp)
endif()

file(CONFIGURE OUTPUT gpu_kernels.cpp CONTENT "#include \"attention/backend.h\"
namespace anymask::gpu {
${declarations}
const std::vector<Kernel>& kernels() {
  static const std::vector<Kernel> table = [] {
    std::vector<Kernel> all;
${calls}    return all;
  }();
  return table;
}
}
")
target_sources(anymask PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/gpu_kernels.cpp)
set_property(SOURCE gpu/backend.cpp PROPERTY COMPILE_DEFINITIONS ANYMASK_ONLY_CAPABILITY=${ANYMASK_ONLY_CAPABILITY})
