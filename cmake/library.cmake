# lockstep::lockstep and lockstep::main, the two targets that users link. The library is shared, so that its modes
# register themselves and a user needs no other dependency than LibTorch.
include(GNUInstallDirs)

add_library(lockstep_library SHARED)
target_link_libraries(lockstep_library PRIVATE ${lockstep_registered} PUBLIC "$<BUILD_INTERFACE:${TORCH_LIBRARIES}>")
target_compile_features(lockstep_library PUBLIC cxx_std_20)
file(GLOB public_headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/harness/include/lockstep/*.hpp")
target_sources(lockstep_library PUBLIC FILE_SET HEADERS BASE_DIRS harness/include FILES ${public_headers})
set_target_properties(lockstep_library PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME lockstep SOVERSION ${PROJECT_VERSION})
add_library(lockstep::lockstep ALIAS lockstep_library)

add_library(lockstep_main STATIC main.cpp)
target_link_libraries(lockstep_main PUBLIC lockstep_library)
set_target_properties(lockstep_main PROPERTIES EXPORT_NAME main POSITION_INDEPENDENT_CODE ON)
add_library(lockstep::main ALIAS lockstep_main)
