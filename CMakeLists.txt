cmake_minimum_required(VERSION 3.25)
project(fulmen VERSION 0.2.0 LANGUAGES CXX)

option(FULMEN_BUILD_TESTS "Build the tests, examples and benchmarks (needs GoogleTest)" OFF)
# Most of a file's compile time goes to LibTorch's headers, which a unity build parses far less often.
option(FULMEN_UNITY_BUILD "Compile each folder as one file" ON)
option(FULMEN_CUDA "Train on GPUs too (needs a CUDA build of LibTorch, and the CUDA Toolkit)" OFF)
option(FULMEN_TRAINER "OFF builds fulmen::amp alone, which needs only LibTorch and fmt" ON)
option(FULMEN_TABLES "Read CSV and Parquet files (needs Apache Arrow)" OFF)
option(FULMEN_IMAGES "Read pictures (needs libjpeg-turbo, libpng, libwebp and libexif)" OFF)
# Also in a subproject, whose host needs the shared libraries wherever it is installed.
option(FULMEN_INSTALL "Add the rules for `cmake --install` and CPack" ON)
option(FULMEN_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
option(FULMEN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FULMEN_FUZZ "Build the libFuzzer targets (needs Clang and FULMEN_SANITIZE)" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(FULMEN_SANITIZE)
  # LibTorch does not export the type information that the vptr check needs.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()
if(FULMEN_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/add_library.cmake)

fulmen_add_shared_library(amp fulmen_amp
  core backend/device backend backend/kernels precision distributed optim plugins)
if(FULMEN_TRAINER)
  fulmen_add_shared_library(fulmen fulmen
    core/formats metrics data data/text data/chat data/tables data/images trainer callbacks models
    models/exported cli/yaml cli/report cli)
  target_link_libraries(fulmen_fulmen PUBLIC fulmen::amp)
endif()

if(FULMEN_INSTALL)
  include(cmake/package.cmake)
endif()
if(FULMEN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
if(FULMEN_BUILD_TESTS OR FULMEN_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
