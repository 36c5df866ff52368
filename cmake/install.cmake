# What `cmake --install` gives: the static library, its headers, and the files for find_package(anymask).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/anymask)

configure_file(cmake/anymask-config.cmake.in anymask-config.cmake @ONLY)
write_basic_package_version_file(anymask-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS anymask EXPORT anymask-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT anymask-targets NAMESPACE anymask:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/anymask-config.cmake ${PROJECT_BINARY_DIR}/anymask-config-version.cmake
        DESTINATION ${package_folder})
install(DIRECTORY include/anymask TYPE INCLUDE)
