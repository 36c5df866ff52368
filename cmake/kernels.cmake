# Builds the GPU kernels from their tables of variants. nvcc takes longer over the headers than over a few kernels, so
# a source holds several tables. This also writes gpu::kernels(), which lists them in the order in which they are added.
set(dtype_BFloat16 kBFloat16)
set(dtype_Float16 kFloat16)
set(dtype_Float8 kFloat8E4M3)
set(dtype_float kFloat32)

function(add_gpu_object name source)
  add_object(anymask_${name} ${source} --use_fast_math ${ARGN})
  if(ANYMASK_STRICT)
    set_target_properties(anymask_${name} PROPERTIES
                          CUDA_COMPILER_LAUNCHER "bash;${PROJECT_SOURCE_DIR}/cmake/refuse_slow_wgmma.sh")
  endif()
endfunction()

# Adds to the next source the variants in `table` of `kernel`, which is in gpu/<folder>/<file>.cuh, for some types.
macro(add_table family folder file kernel table arch)
  string(APPEND includes "#include \"gpu/${folder}/${file}.cuh\"\n")
  foreach(element ${ARGN})
    string(APPEND tables "  instantiate<${folder}::${kernel}Kernel, ${folder}::k${table}Variants, ${element}, ${arch}>(\n"
                         "      all, \"${family}\", DType::${dtype_${element}});\n")
  endforeach()
endmacro()

# Ends a source. Further arguments go to nvcc.
macro(end_source name)
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "${includes}namespace anymask::gpu {
void add_${name}(std::vector<Kernel>& all) {\n${tables}}\n}\n")
  add_gpu_object(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu ${ARGN})
  string(APPEND declarations "void add_${name}(std::vector<Kernel>& all);\n")
  string(APPEND calls "    add_${name}(all);\n")
  set(includes "")
  set(tables "")
endmacro()

macro(add_plain_tables prefix table arch)
  foreach(pass Forward Backward Weights Renormalise)
    string(TOLOWER ${pass} file)
    add_table(${prefix}_${file} generic ${file} ${pass} ${table} ${arch} ${ARGN})
  endforeach()
endmacro()

macro(add_portable_tables arch)
  add_table(sm${arch}_decode sm80 decode Decode Decode ${arch} ${ARGN})
  add_table(sm${arch}_forward sm80 forward Forward Forward ${arch} ${ARGN})
  add_table(sm${arch}_key_weights sm80 key_weights KeyWeights ScoresOnly ${arch} ${ARGN})
  add_table(sm${arch}_renormalise sm80 renormalise Renormalise ScoresOnly ${arch} ${ARGN})
  add_plain_tables(sm${arch}_gather MmaSync ${arch} ${ARGN})
endmacro()

set(includes "")
set(tables "")
set(halves BFloat16 Float16)
if(ANYMASK_WITH_HOPPER)
  set(no_spills ${ANYMASK_HOPPER_CODE} -Xptxas=--warn-on-spills)
  foreach(half ${halves})
    add_table(sm90_backward sm90 backward Backward Backward 90 ${half})
    end_source(sm90_backward_${half} ${no_spills})
    add_table(sm90_forward sm90 forward Forward Forward 90 ${half})
    end_source(sm90_forward_${half} ${no_spills})
  endforeach()
  add_table(sm90_forward sm90 forward Forward Float8Forward 90 Float8)
  add_table(sm90_prefill sm90 prefill Prefill Prefill 90 ${halves})
  end_source(sm90_prefill ${no_spills})
  add_table(sm90_decode sm90 decode Decode Decode 90 ${halves})
  add_table(sm90_decode sm90 decode Decode Float8Decode 90 Float8)
  end_source(sm90_decode ${no_spills})
  add_table(sm90_gather_by_keys sm90 gather_by_keys GatherByKeys GatherByKeys 90 ${halves})
  add_table(sm90_gather_by_patches sm90 gather_by_patches GatherByPatches GatherByPatches 90 ${halves})
  foreach(pass Forward Mla Backward Weights)
    string(TOLOWER gather_${pass} file)
    add_table(sm90_${file} sm90 ${file} Gather${pass} Gather${pass} 90 ${halves})
  endforeach()
  end_source(sm90_gather ${no_spills})
  add_table(sm80_decode sm80 decode Decode Decode 90 Float8)
  end_source(sm80_float8 ${ANYMASK_HOPPER_CODE})
  add_gpu_object(pdl_passes gpu/common/pdl_passes.cu ${no_spills})
endif()
if(ANYMASK_WITH_LATER)
  foreach(half ${halves})
    add_table(sm80_backward sm80 backward Backward Backward 80 ${half})
    add_portable_tables(80 ${half})
    end_source(sm80_${half} ${ANYMASK_LATER_CODE})
  endforeach()
endif()
if(ANYMASK_WITH_TURING)
  add_table(sm75_backward sm80 backward Backward Backward 75 Float16)
  add_portable_tables(75 Float16)
  end_source(sm75 ${ANYMASK_TURING_CODE})
endif()
if(ANYMASK_WITH_CUDA)
  add_plain_tables(generic Float16 70 Float16)
  add_plain_tables(generic Float32 70 float)
  end_source(generic ${ANYMASK_GENERIC_CODE})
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
set_property(SOURCE gpu/backend.cpp PROPERTY COMPILE_DEFINITIONS ANYMASK_ONLY_CAPABILITY=${ANYMASK_ONLY_CAPABILITY}
             ANYMASK_OLDEST_CAPABILITY=${ANYMASK_OLDEST_CAPABILITY})
