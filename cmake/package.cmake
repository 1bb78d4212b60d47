# What `cmake --install` and CPack give.
include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/lockstep")
set_target_properties(lockstep lockstep-core lockstep_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep)
install(TARGETS lockstep_library lockstep_main EXPORT lockstep_targets FILE_SET HEADERS)
install(EXPORT lockstep_targets NAMESPACE lockstep:: DESTINATION "${package_folder}" FILE lockstepTargets.cmake)

get_property(with_cuda GLOBAL PROPERTY LOCKSTEP_WITH_CUDA)
configure_file(cmake/lockstepConfig.cmake.in lockstepConfig.cmake @ONLY)
configure_file(cmake/toolchain.cmake.in toolchain.cmake @ONLY)
write_basic_package_version_file(lockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/lockstepConfig.cmake" "${PROJECT_BINARY_DIR}/lockstepConfigVersion.cmake"
              "${PROJECT_BINARY_DIR}/toolchain.cmake" cmake/libtorch.cmake cmake/add_checks.cmake
              cmake/add_listed_tests.cmake
        DESTINATION "${package_folder}")
install(DIRECTORY docs examples DESTINATION "${CMAKE_INSTALL_DOCDIR}")
install(FILES README.md DESTINATION "${CMAKE_INSTALL_DOCDIR}")

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "lockstep-${PROJECT_VERSION}-libtorch-${lockstep_torch_version}-${CMAKE_SYSTEM_PROCESSOR}")
include(CPack)

add_custom_target(lockstep_installable)
add_dependencies(lockstep_installable lockstep lockstep-core lockstep_library lockstep_main)
