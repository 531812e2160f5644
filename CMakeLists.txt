# Builds the CPU kernels as one library with a C interface. It links neither Python nor torch.
cmake_minimum_required(VERSION 3.20)
project(speed_strategy LANGUAGES CXX)

include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Python may have loaded an older msvcp140.dll than the compiler's, whose std::mutex would then crash.
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
include_directories(csrc)

if(MSVC)
  add_compile_options(/W3 /fp:precise /permissive-)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    # The older preprocessor and lambda parser mishandle variadic macros and nested generic lambdas.
    add_compile_options(/Zc:preprocessor /Zc:lambda)
  else()
    add_compile_options(/clang:-ffp-contract=off)
  endif()
  set(flags_avx2 /arch:AVX2)
  set(flags_avx512 /arch:AVX512)
else()
  # Errno and traps keep square roots and selects from vectorising. If the compiler fuses no multiply-adds, every
  # instruction set gives the same bits.
  add_compile_options(-O3 -Wall -Wextra -fno-math-errno -fno-trapping-math -ffp-contract=off)
  set(flags_avx2 -mavx2 -mf16c -mfma)
  set(flags_avx512 -mf16c -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
  # Only intrinsics use these instructions, in code that runs after a check for them.
  check_cxx_compiler_flag(-mavx512bf16 SPEED_AVX512_BF16)
  if(SPEED_AVX512_BF16)
    list(APPEND flags_avx512 -mavx512bf16)
  endif()
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills wide vectors with aligned moves to a stack that Windows aligns to only 16 bytes.
    list(APPEND flags_avx2 -Wa,-muse-unaligned-vector-move)
    list(APPEND flags_avx512 -Wa,-muse-unaligned-vector-move)
  endif()
endif()

add_library(speed_cpu MODULE csrc/cpu/library.cpp csrc/cpu/threads.cpp)
target_link_libraries(speed_cpu PRIVATE Threads::Threads)
set_target_properties(speed_cpu PROPERTIES PREFIX "")
if(MINGW)
  # Python doesn't search PATH for the DLLs that a library needs.
  target_link_options(speed_cpu PRIVATE -static)
endif()

# Ask the compiler: CMAKE_SYSTEM_PROCESSOR names the host in some cross builds.
function(compiler_defines gcc_macro msvc_macro result)
  check_cxx_source_compiles(
    "#if !defined(${gcc_macro}) && !defined(${msvc_macro})\n#error\n#endif\nint main() {}" ${result})
endfunction()
compiler_defines(__x86_64__ _M_X64 SPEED_X86)
compiler_defines(__aarch64__ _M_ARM64 SPEED_NEON)

if(SPEED_X86)
  set(instruction_sets baseline avx2 avx512)
  target_compile_definitions(speed_cpu PRIVATE SPEED_X86 $<$<BOOL:${SPEED_AVX512_BF16}>:SPEED_AVX512_BF16>)
elseif(SPEED_NEON)
  set(instruction_sets neon)
  target_compile_definitions(speed_cpu PRIVATE SPEED_NEON)
else()
  set(instruction_sets baseline)
endif()

file(GLOB op_sources CONFIGURE_DEPENDS csrc/cpu/ops/*.cpp)
file(GLOB product_sources CONFIGURE_DEPENDS csrc/cpu/products/*.cpp)
foreach(name IN LISTS instruction_sets)
  add_library(ops_${name} OBJECT csrc/cpu/tiles.cpp ${op_sources})
  if(name MATCHES "^avx")
    target_sources(ops_${name} PRIVATE ${product_sources})
  endif()
  target_compile_definitions(ops_${name} PRIVATE SPEED_TARGET=${name})
  target_compile_options(ops_${name} PRIVATE ${flags_${name}})
  target_link_libraries(speed_cpu PRIVATE ops_${name})
endforeach()

# Not beside the Python modules, where `import` would take it for an extension.
install(TARGETS speed_cpu LIBRARY DESTINATION speed_strategy/ops/native/lib)
