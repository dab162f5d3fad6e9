cmake_minimum_required(VERSION 3.21)
project(lorakit LANGUAGES NONE)

option(LORAKIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(LORAKIT_EMULATE_AVX512 "Also build the AVX-512 level from plain instructions, on any processor" OFF)

install(DIRECTORY adapters/ DESTINATION lorakit/bundled_adapters)

# A machine without a toolchain still gets the package. With one, any error fails the build.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT CMAKE_CXX_COMPILER OR NOT Python_FOUND OR WIN32)
  message(WARNING "No C++ compiler or no Python headers: lorakit will run on its slow reference backend.")
  return()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(LORAKIT_SANITIZE)
  add_compile_definitions(LORAKIT_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize=alignment,null,pointer-overflow,object-size
                      -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(source lorakit/backends/cpu/csrc)
nanobind_add_module(_core NOMINSIZE
  ${source}/adapter.cpp ${source}/levels.cpp ${source}/memory.cpp ${source}/module.cpp ${source}/pass.cpp
  ${source}/pass_attention.cpp ${source}/pass_linear.cpp ${source}/pass_products.cpp ${source}/pass_rows.cpp
  ${source}/team.cpp
  ${source}/weights.cpp ${source}/workspace.cpp ${source}/rounded/integer_weights.cpp ${source}/rounded/run_codes.cpp
  ${source}/experts/experts.cpp ${source}/experts/mixture.cpp ${source}/experts/pass_experts.cpp
  ${source}/narrow/balancing.cpp ${source}/narrow/codes.cpp ${source}/narrow/exact_packing.cpp
  ${source}/narrow/integer_packing.cpp ${source}/recurrent/pass_recurrent.cpp ${source}/recurrent/recurrence.cpp)
target_compile_options(_core PRIVATE -Wall -Wextra -fopenmp-simd)

# On Linux this resolves to the libgomp that torch has loaded. With clang it would be a second runtime.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
else()
  find_package(Threads REQUIRED)
  target_link_libraries(_core PRIVATE Threads::Threads)
endif()

# Compiles `file` into the table of kernels `name`, with the vectors and tiles of `shape` and the remaining flags.
function(add_kernels name file shape)
  add_library(${name} OBJECT ${source}/level/${file})
  target_compile_definitions(${name} PRIVATE LORAKIT_LEVEL_${shape} LORAKIT_KERNELS=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_core PRIVATE ${name})
endfunction()

function(add_level name shape)
  add_kernels(${name}_kernels level.cpp ${shape} ${ARGN})
  add_kernels(${name}_integers integer_level.cpp ${shape} ${ARGN})
endfunction()

add_level(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_core PRIVATE LORAKIT_X86_LEVELS)
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
  add_level(avx2 avx2 ${avx2_flags})
  add_level(avx512 avx512 ${avx512_flags})
  add_kernels(avx512vnni_integers integer_level.cpp avx512 ${avx512_flags} -mavx512vnni)

  # It takes GCC 11 or clang 12, and an assembler as recent.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavxvnni)
  check_cxx_source_compiles("int main() { asm(\"%{vex%} vpdpwssd %%ymm0, %%ymm1, %%ymm2\" :); }" COMPILES_AVXVNNI)
  unset(CMAKE_REQUIRED_FLAGS)
  if(COMPILES_AVXVNNI)
    target_compile_definitions(_core PRIVATE LORAKIT_HAS_AVXVNNI)
    add_kernels(avxvnni_integers integer_level.cpp avx2 ${avx2_flags} -mavxvnni)
  endif()

  # An editable install is a contributor's, whose tests must cover the widest tiles on any processor.
  if(SKBUILD_STATE STREQUAL "editable")
    include(CheckCXXSourceRuns)
    check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512bw\"); }" RUNS_AVX512)
    if(NOT RUNS_AVX512)
      set(LORAKIT_EMULATE_AVX512 ON)
    endif()
  endif()
  if(LORAKIT_EMULATE_AVX512)
    target_compile_definitions(_core PRIVATE LORAKIT_EMULATE_AVX512)
    add_level(emulated avx512 -O1)
  endif()
endif()

install(TARGETS _core LIBRARY DESTINATION lorakit/backends/cpu)
