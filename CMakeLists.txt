cmake_minimum_required(VERSION 3.18)
project(longstride LANGUAGES CXX)

option(LONGSTRIDE_SANITIZE "Build under AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# One answer everywhere: the compiler may neither fuse nor reorder arithmetic, whatever CXXFLAGS says.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-math-errno)
add_compile_options(-Werror=switch)  # a new weight format must be handled everywhere
include_directories(kernels)
if(LONGSTRIDE_SANITIZE)
  add_compile_definitions(LONGSTRIDE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

# Its own library, because nanobind compiles a module for size.
file(GLOB runtime_sources CONFIGURE_DEPENDS kernels/runtime/*.cpp)
add_library(kernels STATIC ${runtime_sources})
target_compile_options(kernels PRIVATE -Wall -Wextra)
target_link_libraries(kernels PUBLIC Threads::Threads)

# Compiles the ops into `target`, as namespace `name`, from simd/<header>.h with the remaining flags.
function(add_instruction_set target name header)
  add_library(ops_${name} OBJECT ${PROJECT_SOURCE_DIR}/kernels/ops/table.cpp)
  target_compile_definitions(ops_${name} PRIVATE LONGSTRIDE_ISA=${name} LONGSTRIDE_ISA_NAME="${name}"
                                                 LONGSTRIDE_ISA_HEADER="simd/${header}.h")
  # GCC's own AVX-512 headers trip its uninitialised-value warning.
  target_compile_options(ops_${name} PRIVATE -Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:ops_${name}>)
endfunction()

add_instruction_set(kernels portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_instruction_set(kernels avx2 avx2 -mavx2 -mfma -mf16c)
  if(NOT LONGSTRIDE_SANITIZE)  # these are slow to build there, and the tests' emulations have the same source
    add_instruction_set(kernels avxvnni avxvnni -mavx2 -mavxvnni -mfma -mf16c)
    add_instruction_set(kernels avx512 avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(kernels neon neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS kernels/bindings/*.cpp)
  nanobind_add_module(_native ${binding_sources})
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION longstride)
else()
  add_subdirectory(kernels/tests)
endif()
