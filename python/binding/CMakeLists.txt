find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_C STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS module.cpp openmp.cpp)
target_link_options(_C PRIVATE LINKER:--as-needed)
target_link_libraries(_C PRIVATE anymask anymask_internal ${CMAKE_DL_LIBS})
target_compile_definitions(_C PRIVATE ANYMASK_VERSION="${PROJECT_VERSION}")
install(TARGETS _C LIBRARY DESTINATION anymask COMPONENT python EXCLUDE_FROM_ALL)
