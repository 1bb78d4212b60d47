include(CheckCXXSourceCompiles)
include(FetchContent)

set(lockstep_pack "${CMAKE_CURRENT_LIST_DIR}/../ci/pack")

# Makes the target lockstep_uses_NAME of a header and a library, if they are there and this compiler can use them. Conda's
# compiler, for one, cannot use the system's. Any further arguments go to the searches.
function(lockstep_find name header library call)
  # A search is skipped if its variable is set, as Torch's own files and a user's project may have left it.
  set(folder folder-NOTFOUND)
  set(file file-NOTFOUND)
  find_path(folder "${header}" NO_CACHE ${ARGN})
  set(linked "")
  if(library)
    find_library(file "${library}" NO_CACHE ${ARGN})
    set(linked "${file}" ZLIB::ZLIB)
  endif()
  if(NOT folder OR (library AND NOT file))
    return()
  endif()
  add_library(lockstep_found_${name}_${ARGC} INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep_found_${name}_${ARGC} INTERFACE "${folder}")
  target_link_libraries(lockstep_found_${name}_${ARGC} INTERFACE ${linked})
  set(CMAKE_REQUIRED_LIBRARIES lockstep_found_${name}_${ARGC})
  set(CMAKE_REQUIRED_QUIET ON)
  string(MD5 place "${folder}${file}")
  check_cxx_source_compiles("#include <${header}>\nint main() { ${call}; }" LOCKSTEP_WORKS_${place})
  if(LOCKSTEP_WORKS_${place})
    add_library(lockstep_uses_${name} ALIAS lockstep_found_${name}_${ARGC})
  endif()
endfunction()

# The same, for a library that the first release did not need. If it is missing, Debian's or Ubuntu's package is unpacked
# into the build folder, without root. If the target is still not there, the caller builds the library from its source.
function(lockstep_find_or_unpack name header library call package)
  lockstep_find(${name} "${header}" "${library}" "${call}")
  if(TARGET lockstep_uses_${name} OR FETCHCONTENT_FULLY_DISCONNECTED)
    return()
  endif()
  set(unpacked "${PROJECT_BINARY_DIR}/unpacked/${name}")
  if(NOT EXISTS "${unpacked}/usr")
    message(STATUS "No ${header}: fetching it")
    execute_process(COMMAND "${lockstep_pack}" "${unpacked}" ${package} OUTPUT_QUIET ERROR_QUIET)
  endif()
  file(GLOB folders "${unpacked}/usr/include" "${unpacked}/usr/lib/*-gnu*")
  lockstep_find(${name} "${header}" "${library}" "${call}" PATHS ${folders} NO_DEFAULT_PATH)
endfunction()

# Makes lockstep_uses_NAME of a library of which only the headers are needed: from the system, Debian's package, or GitHub.
function(lockstep_headers name header package repository tag)
  lockstep_find_or_unpack(${name} "${header}" "" "" ${package})
  if(TARGET lockstep_uses_${name})
    return()
  endif()
  # That subfolder has no CMake files, so the library's own are passed over.
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
                               SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(${name})
  add_library(lockstep_uses_${name} INTERFACE)
  target_include_directories(lockstep_uses_${name} SYSTEM INTERFACE "${${name}_SOURCE_DIR}/include")
endfunction()

find_package(Threads REQUIRED)
lockstep_headers(date date/date.h libhowardhinnant-date-dev HowardHinnant/date v3.0.4)
if(SKBUILD) # pip installs no C++ library
  lockstep_headers(cli CLI/CLI.hpp libcli11-dev CLIUtils/CLI11 v2.5.0)
  lockstep_headers(json nlohmann/json.hpp nlohmann-json3-dev nlohmann/json v3.12.0)
  lockstep_headers(fmt fmt/format.h libfmt-dev fmtlib/fmt 11.2.0)
  add_library(CLI11::CLI11 INTERFACE IMPORTED)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_link_libraries(CLI11::CLI11 INTERFACE lockstep_uses_cli)
  target_link_libraries(nlohmann_json::nlohmann_json INTERFACE lockstep_uses_json)
  get_target_property(LOCKSTEP_FMT_INCLUDE lockstep_uses_fmt INTERFACE_INCLUDE_DIRECTORIES)
  return()
endif()
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

if(NOT LOCKSTEP_CORE_ONLY)
  include("${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake")
endif()
# Torch's headers include fmt, so every layer takes the copy that Torch sees.
find_path(LOCKSTEP_FMT_INCLUDE fmt/format.h HINTS "${TORCH_INSTALL_PREFIX}/include" REQUIRED)
if(LOCKSTEP_CORE_ONLY)
  return()
endif()

find_package(ZLIB REQUIRED)
find_package(benchmark REQUIRED)

lockstep_find_or_unpack(archive archive.h archive "archive_read_support_format_tar(archive_read_new())" libarchive-dev)
if(NOT TARGET lockstep_uses_archive)
  # As a project of its own, so that its many options stay out of the user's cache. Only its reader of tar is needed.
  include(ExternalProject)
  set(built "${PROJECT_BINARY_DIR}/libarchive")
  set(without ACL BZip2 CAT CNG CPIO EXPAT ICONV LIBB2 LIBXML2 LZ4 LZMA OPENSSL PCRE2POSIX PCREPOSIX TAR TEST UNZIP WERROR
              XATTR ZLIB ZSTD)
  list(TRANSFORM without REPLACE ".+" "-DENABLE_\\0=OFF")
  FetchContent_Declare(libarchive GIT_REPOSITORY https://github.com/libarchive/libarchive.git GIT_TAG v3.8.1 GIT_SHALLOW ON
                                  SOURCE_SUBDIR doc)
  FetchContent_MakeAvailable(libarchive)
  ExternalProject_Add(lockstep_libarchive SOURCE_DIR "${libarchive_SOURCE_DIR}" BINARY_DIR "${built}" INSTALL_COMMAND ""
                      CMAKE_ARGS ${without} -DCMAKE_BUILD_TYPE=Release -DCMAKE_POSITION_INDEPENDENT_CODE=ON
                      BUILD_COMMAND "${CMAKE_COMMAND}" --build . --target archive_static
                      BUILD_BYPRODUCTS "${built}/libarchive/libarchive.a")
  add_library(lockstep_uses_archive INTERFACE)
  add_dependencies(lockstep_uses_archive lockstep_libarchive)
  target_include_directories(lockstep_uses_archive SYSTEM INTERFACE "${libarchive_SOURCE_DIR}/libarchive")
  target_link_libraries(lockstep_uses_archive INTERFACE "${built}/libarchive/libarchive.a")
endif()

find_path(LOCKSTEP_MATIO_INCLUDE matio.h)
find_library(LOCKSTEP_MATIO matio)
if(LOCKSTEP_MATIO AND LOCKSTEP_MATIO_INCLUDE)
  set(lockstep_matio lockstep_matio)
  add_library(lockstep_matio INTERFACE)
  target_include_directories(lockstep_matio SYSTEM INTERFACE "${LOCKSTEP_MATIO_INCLUDE}")
  target_link_libraries(lockstep_matio INTERFACE "${LOCKSTEP_MATIO}")
  list(APPEND lockstep_definitions LOCKSTEP_MATIO)
else()
  message(STATUS "No libmatio: --data will not read SVHN")
endif()
