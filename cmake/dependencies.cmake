include("${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake")
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Torch's headers include fmt, so every layer takes the copy that Torch sees.
find_path(LOCKSTEP_FMT_INCLUDE fmt/format.h HINTS "${TORCH_INSTALL_PREFIX}/include" REQUIRED)
