file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(kernel_tests ${test_sources})
target_link_libraries(kernel_tests PRIVATE kernels)
# The tests' own code takes longer to compile than to run, and most of that is standard headers.
target_compile_options(kernel_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers -O1)
set_target_properties(kernel_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  # Its 64-byte vectors never cross a file's edge, so their calling convention does not matter.
  add_instruction_set(kernel_tests emulated_avx512 avx512 -DLONGSTRIDE_EMULATE_AVX512 -Wno-psabi -O1)
  add_instruction_set(kernel_tests emulated_avxvnni avxvnni -DLONGSTRIDE_EMULATE_AVX_VNNI -mavx2 -mfma -mf16c -O1)
endif()
